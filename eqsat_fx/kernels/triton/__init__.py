"""A matmul with its epilogue, as one Triton kernel. Triton is imported only to build one."""
