"""The subcommands of `pretrain`. Their docstrings and help texts are the source of the CLI reference."""
