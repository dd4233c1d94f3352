"""What all GPU backends use: launching, routing, sorting, activations and the combine."""
