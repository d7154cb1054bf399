"""What differs between one device, DP and DDP."""
