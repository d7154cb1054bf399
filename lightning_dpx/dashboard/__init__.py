"""The DPX tab of TensorBoard. Nothing here imports torch."""
