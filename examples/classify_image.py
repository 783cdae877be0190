"""Say what an image shows, with a pretrained classifier. It needs Pillow.

python examples/classify_image.py photo.jpg
"""

import argparse

import torch
import transformers
from PIL import Image, ImageOps

import tessera_tvm as tessera

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("images", nargs="+")
parser.add_argument("--model", default="microsoft/resnet-50")
parser.add_argument("--verify", action="store_true", help="compare with PyTorch")
args = parser.parse_args()

processor = transformers.AutoImageProcessor.from_pretrained(args.model)
loader = transformers.AutoModelForImageClassification
classifier = loader.from_pretrained(args.model, dtype=torch.float32).eval()


def read(path):
    """Loads an image and preprocesses it as in training: upright, resized and normalized."""
    try:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        parser.error(str(error))
    return processor(image, return_tensors="pt")["pixel_values"]


model = tessera.compile(classifier, (read(args.images[0]),))

for path in args.images:
    pixels = read(path)
    logits = model(pixels).logits
    if args.verify:
        with torch.no_grad():
            torch.testing.assert_close(logits, classifier(pixels).logits, rtol=1e-4, atol=1e-4)
    print(path)
    for chance, label in zip(*logits[0].softmax(0).topk(5), strict=True):
        print(f"{chance:7.1%}  {classifier.config.id2label[int(label)]}")
