"""The key statistics: measuring them on a worker, and the file that stores them."""
