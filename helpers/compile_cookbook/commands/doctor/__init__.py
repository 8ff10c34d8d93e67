"""`compile-cookbook doctor` examines this machine, and runs three recipes on it."""
