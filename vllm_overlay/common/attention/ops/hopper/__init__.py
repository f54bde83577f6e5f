"""Attention for many query rows a KV head, warp-specialised for Hopper and written in Gluon.

Triton's interpreter cannot run these kernels. They must equal the Triton ones, which it can.
"""
