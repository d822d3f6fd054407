"""Training data: splits, TFRecord shards and batch iterators. Methods supply the encoders."""
