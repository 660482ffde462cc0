"""What a guard does for backends that queue their collectives on a device, as NCCL does."""
