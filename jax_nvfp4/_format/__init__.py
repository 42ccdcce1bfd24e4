"""What NVFP4 is: the array, the specifications of it and of its products, and its layouts."""
