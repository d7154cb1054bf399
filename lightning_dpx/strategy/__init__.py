"""`DPXStrategy`, its options, and what all modes do alike."""
