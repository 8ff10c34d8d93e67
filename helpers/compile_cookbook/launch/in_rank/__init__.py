"""The launcher's code that runs inside a rank, whoever started that rank."""
