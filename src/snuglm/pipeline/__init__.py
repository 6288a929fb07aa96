"""The jobs behind the commands, and the processes that run them."""
