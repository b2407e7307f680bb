import pytest

from onediff_sd.kernels.jit.padded_heads import MARK, skip_padding

PRODUCT = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16"


def sums(count):
    return "{" + ",".join(f"%r{index}" for index in range(count)) + "}"


def group(products):
    return "\n".join(["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"])


def attention(depth, columns):
    scores = [f"{PRODUCT.format(64)} {sums(32)}, %q{k}, %k{k}, %p1, 1, 1, 0, 0;" for k in range(depth)]
    values, totals = (
        [f"{PRODUCT.format(n)} {sums(n // 2)}, {{%w{k}}}, %v{k}, %p1, 1, 1, 1;" for k in range(4)] for n in (columns, 8)
    )
    return "\n".join(map(group, (scores, values, totals)))


@pytest.mark.parametrize(
    ("head", "width", "depth"), [(40, 64, 3), (56, 64, 4), (64, 64, 4), (80, 128, 5), (120, 128, 8)]
)
def test_only_the_heads_own_channels_are_multiplied(head, width, depth):
    mark = f"{MARK} {head} of {width}\n"
    assert skip_padding(mark + attention(width // 16, width)).split() == (mark + attention(depth, head)).split()


def test_a_kernel_without_the_mark_is_left_alone():
    assert skip_padding(attention(4, 64)) == attention(4, 64)
