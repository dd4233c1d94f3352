"""From one form of a layer's weights to another: quantised, prepared for a GPU, or cut into shares."""
