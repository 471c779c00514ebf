"""The command line, and the programs that bring data in. They are clients of a server."""
