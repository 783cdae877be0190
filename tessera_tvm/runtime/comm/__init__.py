"""Communication between ranks, through torch.distributed."""
