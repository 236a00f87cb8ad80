"""The synthetic compositional suite: a file per family, and the splits built from them."""
