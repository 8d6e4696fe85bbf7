"""The CUDA back end. It is imported only when a GPU is used."""
