"""The command-line interface, which parses arguments, calls the API and prints the results."""
