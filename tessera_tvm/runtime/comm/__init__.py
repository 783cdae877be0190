"""Communication between ranks, through torch.distributed. Importing any module here needs torch."""
