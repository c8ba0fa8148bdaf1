"""What all training shares: the loop, splits, augmentation, and tables of labels."""
