"""AGCosPlace in torch, its weights files and its exports."""
