"""Runs a library that is built on ONNX Runtime, whole: `python libraries.py NAME SIDE FILE`.

SIDE is "tessera" or "real". The library's results are pickled to FILE.
"""

import os
import pickle
import sys

import numpy as np

SENTENCES = ["Yes.", "A compiler turns a model into native code. " * 9, "Où est la gare ?", ""]
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _embedder_folder():
    from huggingface_hub import snapshot_download

    return snapshot_download(EMBEDDER, allow_patterns=["*.json", "onnx/model.onnx"])


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source, file = ModelSource(hf="local"), "onnx/model.onnx"
    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, source, 384, file)
    model = TextEmbedding("local", specific_model_path=_embedder_folder())
    return [model.model.model], {"embeddings": np.array(list(model.embed(SENTENCES)))}


def optimum():
    from sentence_transformers import SentenceTransformer

    options = {"file_name": "onnx/model.onnx"}
    model = SentenceTransformer(_embedder_folder(), backend="onnx", model_kwargs=options)
    results = {"embeddings": model.encode(SENTENCES)}
    model[0].auto_model.use_io_binding = True
    return [model[0].auto_model.session], results | {"bound": model.encode(SENTENCES)}


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    def speech(text, **options):
        chunks = voice.synthesize(text, SynthesisConfig(**options))
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    hf_hub_download(VOICE[0], f"{VOICE[1]}.json")
    voice = PiperVoice.load(hf_hub_download(*VOICE))
    assert 0.03 < speech("Yes indeed.").std() < 0.5  # no two runtimes draw the same noise
    audio = speech("Yes. A compiler turns a model into code.", noise_scale=0, noise_w_scale=0)
    return [voice.session], {"audio": audio}


def rapidocr():
    import rapidocr
    from PIL import Image, ImageDraw
    from rapidocr.utils.download_file import DownloadFile

    image = Image.new("RGB", (640, 200), "white")
    for row, text in enumerate(["A compiler turns a model", "into native code 2468"]):
        ImageDraw.Draw(image).text((20, 30 + 80 * row), text, "black", font_size=44)
    DownloadFile._make_http_request = None  # only the models in the package may be used
    engine = rapidocr.RapidOCR()
    found = engine(np.array(image))
    assert "compiler" in found.txts[0]
    sessions = [x.session.session for x in (engine.text_det, engine.text_cls, engine.text_rec)]
    return sessions, {"text": found.txts, "boxes": found.boxes, "scores": found.scores}


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    # Two seconds of a vowel whose pitch and loudness vary, between silences.
    time = np.arange(32_000) / 16_000
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(5 * time)) / 16_000
    formants = 700 + 300 * np.sin(9 * time), 1400 + 500 * np.cos(7 * time)
    gains = [sum(1 / (1 + ((120 * n - x) / 90) ** 2) for x in formants) for n in range(1, 30)]
    vowel = (
        sum(gain * np.sin(n * phase) for n, gain in enumerate(gains, 1)) * np.sin(11 * time) ** 2
    )
    audio = torch.tensor(np.pad(vowel / 8, 8000), dtype=torch.float32)
    model = load_silero_vad(onnx=True)
    spans = [(x["start"], x["end"]) for x in get_speech_timestamps(audio, model)]
    assert spans
    return [model.session], {
        "spans": spans,
        "16 kHz": model.audio_forward(audio, 16_000).numpy(),
        "8 kHz, two streams": model.audio_forward(audio.reshape(-1, 2).T, 8000).numpy(),
    }


if __name__ == "__main__":
    name, side, file = sys.argv[1:]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if side == "tessera":
        import tessera_tvm.session

        tessera_tvm.session.install()
    sessions, results = globals()[name]()
    for made in sessions:
        assert type(made).__module__.startswith("tessera_tvm") == (side == "tessera")
    with open(file, "wb") as output:
        pickle.dump(results, output)
