"""DDP: a process for each device."""
