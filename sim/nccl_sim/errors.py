class InputError(Exception):
    """Bad input. The message names the cause and the way out."""
