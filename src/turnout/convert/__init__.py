"""From one form of a layer's weights to another: quantised, prepared for a GPU, stacked, or cut into shares."""
