"""Times fused_conv_bn beside PyTorch. Run ``python -m benchmarks --help``."""
