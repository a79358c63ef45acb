"""`stillroom doctor`: checks the GPUs, the network and the storage with the code that training uses."""
