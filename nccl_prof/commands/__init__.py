"""The command line. A command only wires arguments to a function and a reporter."""
