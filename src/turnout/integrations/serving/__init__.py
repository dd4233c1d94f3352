"""What the plugins for serving engines share. Both engines keep a layer's experts in parameters `w13_*` and `w2_*`."""
