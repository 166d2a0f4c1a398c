"""Which kernels run, on how many threads, and in which memory."""
