"""What NVFP4 is: the array, the specification, the swizzled scale layout and partition specs."""
