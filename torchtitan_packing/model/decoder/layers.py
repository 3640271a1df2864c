"""The blocks of the Decoder, under torchtitan's parameter names."""

from torch import Tensor, nn

from torchtitan_packing.model.attention.backends import attend
from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.model.decoder.pointwise import RMSNorm, swiglu
from torchtitan_packing.model.decoder.rope import rotate
from torchtitan_packing.segments import Mask


class InnerAttention(nn.Module):
    """Attention proper. It is a module so that context parallelism can wrap it from outside."""

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor, v_BTHD: Tensor, mask: Mask | None) -> Tensor:
        return attend(q_BTHD, k_BTHD, v_BTHD, mask)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.wq = nn.Linear(config.dim, config.n_heads * config.head_size, bias=False)
        self.wk = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.wv = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.wo = nn.Linear(config.n_heads * config.head_size, config.dim, bias=False)
        self.inner_attention = InnerAttention()

    def forward(self, x_BTC: Tensor, rotation: Tensor, mask: Mask | None) -> Tensor:
        heads = (-1, self.head_size)
        q_BTHD = rotate(self.wq(x_BTC).unflatten(-1, heads), rotation)
        k_BTHD = rotate(self.wk(x_BTC).unflatten(-1, heads), rotation)
        v_BTHD = self.wv(x_BTC).unflatten(-1, heads)
        return self.wo(self.inner_attention(q_BTHD, k_BTHD, v_BTHD, mask).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.dim, config.ffn_dim, bias=False)
        self.w2 = nn.Linear(config.ffn_dim, config.dim, bias=False)
        self.w3 = nn.Linear(config.dim, config.ffn_dim, bias=False)

    def forward(self, x_BTC: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x_BTC), self.w3(x_BTC)))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)
        self.attention_norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.ffn_norm = RMSNorm(config.dim, eps=config.norm_eps)

    def forward(self, x_BTC: Tensor, rotation: Tensor, mask: Mask | None) -> Tensor:
        x_BTC = x_BTC + self.attention(self.attention_norm(x_BTC), rotation, mask)
        return x_BTC + self.feed_forward(self.ffn_norm(x_BTC))
