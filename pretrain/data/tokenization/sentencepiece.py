"""SentencePiece tokenizers: training, encoding, and conversion to the Hugging Face format."""

import io
import re
from collections.abc import Sequence

import numpy as np
import sentencepiece as spm
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, decoders, models, normalizers

from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError

Piece = ModelProto.SentencePiece
METASPACE = "\u2581"


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer backed by a SentencePiece model file."""

    file_name = "tokenizer.model"

    def __init__(self, serialized_model: bytes, special_tokens: dict[str, str]) -> None:
        self._processor = spm.SentencePieceProcessor(model_proto=serialized_model)
        self.proto = ModelProto.FromString(serialized_model)
        spec = self.proto.trainer_spec
        pieces = [entry.piece for entry in self.proto.pieces]
        control_ids = {index for index, entry in enumerate(self.proto.pieces) if entry.type == Piece.CONTROL}
        reserved_ids = {index for index, entry in enumerate(self.proto.pieces) if entry.type != Piece.NORMAL}
        spec_tokens = {"bos": spec.bos_piece, "eos": spec.eos_piece, "pad": spec.pad_piece, "unk": spec.unk_piece}
        super().__init__(serialized_model, pieces, control_ids, reserved_ids, spec_tokens | special_tokens)
        self._model_unknown_id = self._processor.unk_id()

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if len(texts) == 1:  # a list argument starts a thread, which is slower than encoding one sentence
            return [self._processor.encode(texts[0], return_type="numpy")]
        return self._processor.encode(texts, return_type="numpy", num_threads=1)

    def _encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._processor.encode(text, return_type="offset_mapping")
        return encoding["ids"], encoding["offsets"]

    def decode(self, ids: Sequence[int]) -> str:
        # A model's embedding matrix may have more rows than the tokenizer has ids.
        return self._processor.decode([int(token_id) for token_id in ids if token_id < self.vocab_size])

    def get_token_bytes(self) -> list[bytes]:
        return [
            bytes([int(token[1:-1], 16)]) if entry.type == Piece.BYTE else token.replace(METASPACE, " ").encode()
            for token, entry in zip(self.pieces, self.proto.pieces, strict=True)
        ]

    def get_prompt_prefix(self) -> list[int]:
        return [self.special_ids.bos]

    def _append_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        if conflicts := set(tokens) & set(self.pieces):
            raise UserError(f"Cannot make the ordinary token {min(conflicts)} special. Use another tokenizer.")
        proto = ModelProto.FromString(self.serialized_model)
        proto.pieces.extend(Piece(piece=token, type=Piece.CONTROL) for token in tokens)
        return SentencePieceTokenizer(proto.SerializeToString(), self.special_tokens)

    def to_json(self) -> str:
        spec = self.proto.normalizer_spec
        normalizer_steps: list[normalizers.Normalizer] = []
        if spec.precompiled_charsmap:
            normalizer_steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            normalizer_steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if spec.add_dummy_prefix:
            normalizer_steps.append(normalizers.Prepend(METASPACE))
        decoder_steps = [decoders.Replace(METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]

        backend = tokenizers.Tokenizer(self._build_huggingface_model())
        backend.normalizer = normalizers.Sequence([*normalizer_steps, normalizers.Replace(" ", METASPACE)])
        backend.decoder = decoders.Sequence([*decoder_steps, decoders.Strip(left=int(spec.add_dummy_prefix))])
        for entry, is_special in zip(self.proto.pieces, self.is_special.tolist(), strict=True):
            if is_special or entry.type == Piece.USER_DEFINED:
                backend.add_tokens([AddedToken(entry.piece, special=is_special, normalized=False)])
        return backend.to_str()

    def _build_huggingface_model(self) -> models.Model:
        spec = self.proto.trainer_spec
        if spec.model_type != TrainerSpec.BPE:
            scored_tokens = [(entry.piece, entry.score) for entry in self.proto.pieces]
            return models.Unigram(scored_tokens, self.special_ids.unk, spec.byte_fallback)
        # SentencePiece merges the adjacent pair that forms the highest-scoring token, so every split of it is a merge.
        scores = {entry.piece: entry.score for entry in self.proto.pieces if entry.type == Piece.NORMAL}
        merges = [
            (token[:split], token[split:])
            for token in sorted(scores, key=lambda token: -scores[token])
            for split in range(len(token) - 1, 0, -1)
            if token[:split] in scores and token[split:] in scores
        ]
        vocabulary = {token: token_id for token_id, token in enumerate(self.pieces)}
        return models.BPE(vocabulary, merges, unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback)


def train_sentencepiece(texts: Sequence[str], model_type: str, vocab_size: int) -> SentencePieceTokenizer:
    """Train a lossless "bpe" or "unigram" tokenizer. Short `texts` may yield fewer than `vocab_size` tokens.

    Raises:
        UserError: If `vocab_size` is too small for the characters in `texts`, or if training fails.
    """
    model_file = io.BytesIO()
    try:
        spm.SentencePieceTrainer.train(
            # Split before newlines: no token may span a period and a newline, or a sentence would end inside it.
            sentence_iterator=(line for text in texts for line in re.split(r"(?<!\n)(?=\n)", text)),
            model_writer=model_file,
            model_type=model_type,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            max_sentence_length=2**15,
            # Lossless: no normalization, no added prefix and no unknown tokens.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            byte_fallback=True,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            control_symbols=["[CLS]", "[SEP]", "[MASK]"],
            num_threads=16,  # constant, because the result of unigram training depends on the thread count
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        message = f"SentencePiece training failed ({error}). Provide more text, or set tokenizer.path."
        if match := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            message = f"tokenizer.vocab_size={vocab_size} is too small: this text needs at least {match[1]}."
        raise UserError(message) from error
    return SentencePieceTokenizer(model_file.getvalue(), {})
