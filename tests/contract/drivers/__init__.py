"""One module per framework, each spelling the same few operations, so that one suite can test them all."""
