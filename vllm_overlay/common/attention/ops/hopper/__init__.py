"""What the kernels for many query rows a KV head share. They are for Hopper, and in Gluon.

Triton's interpreter cannot run them. They must equal the Triton ones, which it can.
"""
