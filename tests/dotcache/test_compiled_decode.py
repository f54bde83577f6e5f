"""The decode kernel's machine code for Hopper: wide loads, no spills, sound wgmma addresses."""

import itertools
from dataclasses import replace

import pytest
import torch

from support.aot import SHARED_MEMORY, compile_launches
from support.coded_cache import BF16, Case
from support.paged import Ragged
from support.sass import wgmma_addresses
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.dotcache.ops import decode
from vllm_overlay.dotcache.ops.tail import TailPool, Tails

# Head size, group and queries: every kind of program, with shared prefixes and without.
LAYERS = [(64, 8, 1), (64, 8, 16), (128, 4, 1), (128, 4, 4), (128, 4, 16), (256, 8, 1)]
LAYERS += [(256, 4, 4), (256, 16, 16), (512, 4, 1), (512, 8, 16)]


def launch(layer, key_bits, block_size, separate_merge):
    size, group, queries = layer
    case = Case(
        Geometry(2 * group, 2, size, queries), key_bits, Ragged([8], [1], block_size, "cpu")
    )
    case.batch.table = torch.zeros(1, 16, dtype=torch.int32)
    cache = replace(case.coded, tail=TailPool.allocate(16, 2, size, BF16, "cpu"))
    plan = case.plan(separate_merge=separate_merge, sharing=True)
    out, tails = torch.empty_like(case.query), Tails.allocate(1, 15 + queries, 16, "cpu")
    decode.attend(case.query, cache, case.batch.table, plan, 0.07, out, tails=tails)


@pytest.mark.parametrize(
    "variant",
    [
        ((256, 8, 4), 4, 528, True),
        *(
            pytest.param((layer, *rest), marks=pytest.mark.slow)
            for layer, rest in itertools.product(LAYERS, [(4, 16, False), (8, 64, True)])
        ),
    ],
    ids=str,
)
def test_decode_compiles_soundly(variant):
    (kernel,) = (k for k in compile_launches(launch, 90, *variant) if "decode" in k.name)
    assert kernel.ptx.count("ld.global.b16") < 8, "codes are not copied ahead"
    assert 2 * kernel.shared_bytes <= SHARED_MEMORY[90]
    addresses = wgmma_addresses(kernel.sass)
    assert len(addresses) == kernel.ptx.count("wgmma.mma_async")
    assert None not in addresses
    (head_size, *_), *_ = variant
    if head_size == 512 and 0 < kernel.stack_bytes <= 64:
        pytest.xfail(f"head size 512 spills {kernel.stack_bytes} bytes")
    assert kernel.stack_bytes == 0


def test_four_programs_of_the_wide_8_bit_kernel_fit_on_an_sm():
    kernels = compile_launches(launch, 90, (256, 8, 1), 8, 64, True)
    assert [kernel.programs_per_sm for kernel in kernels if "decode" in kernel.name] == [4]


def test_an_address_from_a_loaded_register_is_noticed():
    code = """
        /*0000*/ UMOV UR4, 0x40 ;
        /*0010*/ UMOV UR7, 0x80000020 ;
        /*0020*/ UIADD3 UR6, UR4, 0x40, URZ ;
        /*0030*/ HGMMA.64x32x16.F32 R24, R40, gdesc[UR4].tnspB, R24 ;
        /*0040*/ LDG.E R5, desc[UR8][R2.64] ;
        /*0050*/ R2UR UR5, R5 ;
        /*0060*/ UIADD3 UR6, UR5, 0x40, URZ ;
        /*0070*/ HGMMA.64x32x16.F32 R24, R40, gdesc[UR4].tnspB, R24 ;
        /*0080*/ EXIT ;
    """
    assert wgmma_addresses(code) == [0x800, None]


@pytest.mark.parametrize(("load", "address"), [("LDS.64", 0x820), ("LDS.128", None)])
def test_an_address_is_followed_through_ordinary_registers(load, address):
    code = f"""
        /*0000*/ MOV R5, 0x800 ;
        /*0010*/ SHF.R.U32.HI R6, RZ, 0x4, R5 ;
        /*0020*/ {load} R4, [R2] ;
        /*0030*/ IADD3 R6, P0, R6, 0x2, RZ ;
        /*0040*/ IADD3.X R7, RZ, 0x40000000, RZ, P0, !PT ;
        /*0050*/ R2UR UR6, R6 ;
        /*0060*/ R2UR UR7, R7 ;
        /*0070*/ HGMMA.64x8x16.F32 R24, R40, gdesc[UR4], R24 ;
        /*0080*/ EXIT ;
    """
    assert wgmma_addresses(code) == [address]
