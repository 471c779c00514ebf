"""Finding out whether a table would take some rows, without writing them."""
