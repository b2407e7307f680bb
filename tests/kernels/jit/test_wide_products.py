from onediff_sd.kernels.jit.wide_products import MARK, join_products

PRODUCT = "wgmma.mma_async.sync.aligned.m64n{}k32.s32.s8.s8"


def piece(index):
    products = [f"{PRODUCT.format(8)} {{%r{index}0,%r{index}1}}, %a{k}, %b{index}{k}, %p1;" for k in range(2)]
    return [
        "wgmma.fence.sync.aligned;",
        f"add.s64 %b{index}1, %b{index}0, 2;",
        *products,
        "wgmma.commit_group.sync.aligned;",
    ]


def step(*between, mark=MARK):
    lines = [
        mark,
        *piece(1),
        *between,
        *piece(2),
        *piece(3),
        "// wait for regs: %r10",
        "wgmma.wait_group.sync.aligned 3;",
    ]
    return "\n".join(lines)


def test_each_part_of_k_becomes_one_product_from_the_first_pieces_operands():
    assert [line.strip() for line in join_products(step()).splitlines() if line.strip()] == [
        *(f"add.s64 %b{index}1, %b{index}0, 2;" for index in (1, 2, 3)),
        "wgmma.fence.sync.aligned;",
        PRODUCT.format(24) + " {%r10,%r11,%r20,%r21,%r30,%r31}, %a0, %b10, %p1;",
        PRODUCT.format(24) + " {%r10,%r11,%r20,%r21,%r30,%r31}, %a1, %b11, %p1;",
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 1;",
    ]


def test_other_code_is_left_alone():
    for ptx in (step(mark=""), step("mov.b32 %r99, %r10;"), step("$L__BB0_2:"), step(piece(4)[2])):
        assert join_products(ptx) == ptx
