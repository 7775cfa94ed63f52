# Word2Vec continuous bag of words (CBOW), with gensim's default hyperparameters.
extends: word2vec
objective:
  name: cbow
