"""`mixed_int8`: find the layers, watch them on samples, choose their scales, rewrite them."""
