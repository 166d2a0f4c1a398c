"""A small transformer that classifies MNIST from patches, with binary projections, scores and mixing."""

from mnist_bnn import last_accuracy, load_digits, make_parser, make_trainer, positive, run

import minilow
import minilow.functions as F
import minilow.links as L

PATCH, TOKENS, HEADS = 7, 16, 4


def projection(in_size, out_size):
    return L.ElasticLinear(in_size, out_size, scale_init="row_mean")


def normalization(width):
    return L.BatchNormalization(width, axis=(0, 1))  # over images and tokens


class Block(minilow.Chain):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = normalization(width), normalization(width)
        self.qkv, self.out = projection(width, 3 * width), projection(width, width)
        self.up, self.down = projection(width, 2 * width), projection(2 * width, width)

    def attend(self, x):
        batch, tokens, width = x.shape
        depth = width // HEADS
        q, k, v = F.separate(self.qkv(x).reshape(batch, tokens, 3, HEADS, depth).transpose(2, 0, 3, 1, 4))
        scores = F.bgemm(q, F.swapaxes(k, 2, 3), "xor", surrogate="clip") / depth**0.5
        # A token takes the signs of every token whose score is not negative.
        mixed = F.bgemm(scores, v, "attention", surrogate="clip") / tokens**0.5
        return self.out(mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, width))

    def forward(self, x):
        x = x + self.attend(self.attention_norm(x))
        return x + self.down(self.up(self.mlp_norm(x)))


class Transformer(minilow.Chain):
    """As usual in binary networks, the patch embedding and the classifier keep float weights."""

    def __init__(self, width, depth):
        super().__init__()
        self.embed = L.Linear(PATCH * PATCH, width)
        self.position = minilow.Parameter(minilow.initializers.Normal(0.5), (TOKENS, width))
        self.blocks = minilow.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = normalization(width), L.Linear(width, 10)

    def forward(self, images):
        patches = F.reshape(images, (-1, 4, PATCH, 4, PATCH)).transpose(0, 1, 3, 2, 4)
        x = self.embed(patches.reshape(-1, TOKENS, PATCH * PATCH), n_batch_axes=2) + self.position
        return self.head(F.mean(self.norm(self.blocks(x)), axis=1))


def main():
    parser = make_parser(__doc__, epoch=6, batchsize=128)
    parser.add_argument(
        "--width", type=positive, default=128, help=f"features per token, a multiple of {HEADS}"
    )
    parser.add_argument("--depth", type=positive, default=2, help="number of blocks")
    args = parser.parse_args()
    if args.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}, got {args.width}")

    minilow.random.seed(args.seed)
    model = L.Classifier(Transformer(args.width, args.depth)).to_device(args.gpu)
    trainer = make_trainer(args, minilow.optimizers.Adam(alpha=3e-3).setup(model), *load_digits(args, 2))
    trainer.run()
    print(f"test accuracy: {last_accuracy(trainer):.4f}")


if __name__ == "__main__":
    run(main)
