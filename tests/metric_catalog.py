"""Every metric that torchmetrics ships, with arguments to build it and samples to feed it."""

import inspect
import pkgutil
from importlib import import_module

import torch
import torchmetrics as tm
from torch import nn
from torchmetrics import wrappers

BASES = {"BaseAggregator", "MetricInputTransformer"}
#: These need a download or a further package, or take a model in place of samples.
UNTRIED = {
    "BERTScore",
    "CLIPImageQualityAssessment",
    "CLIPScore",
    "ClusterAccuracy",
    "DeepImageStructureAndTextureSimilarity",
    "InfoLM",
    "LearnedPerceptualImagePatchSimilarity",
    "PerceptualPathLength",
}


def shipped():
    """Leaves out classes whose constructor only picks one of the others by `task`."""
    folders = [found.name for found in pkgutil.iter_modules(tm.__path__) if found.ispkg]
    for domain in {*folders, "aggregation"} - {"functional", "utilities"}:
        for name, cls in vars(import_module(f"torchmetrics.{domain}")).items():
            is_metric = tm.Metric in getattr(cls, "__mro__", ()) and not name.startswith("_")
            if is_metric and f".{domain}" in cls.__module__ and "task" not in inspect.signature(cls.__new__).parameters:
                yield domain, name, cls


class Features(nn.Module):
    num_features = 3

    def forward(self, images):
        return images.double().mean((2, 3)) / 255


def accuracy():
    return tm.classification.MulticlassAccuracy(3)


ARGUMENTS = {
    **dict.fromkeys(["min_recall", "min_precision", "min_specificity", "min_sensitivity", "threshold", "beta"], 0.5),
    **{"num_classes": 3, "num_labels": 3, "num_groups": 2, "p": 3, "data_range": 1.0, "mouth_map": [0, 1]},
    **{"things": {0}, "stuffs": {1, 2}},
}
BUILDERS = {
    "BinaryTargetTransformer": lambda cls: cls(tm.classification.BinaryAccuracy(), 0.5),
    "BootStrapper": lambda cls: cls(tm.MaxMetric(), num_bootstraps=2, sampling_strategy="multinomial", std=False),
    "ClasswiseWrapper": lambda cls: cls(tm.classification.MulticlassRecall(3, average=None)),
    "LambdaInputTransformer": lambda cls: cls(accuracy(), transform_pred=torch.neg),
    "MinMaxMetric": lambda cls: cls(accuracy()),
    "MultioutputWrapper": lambda cls: cls(tm.MeanSquaredError(), 3),
    "MultitaskWrapper": lambda cls: cls({"a": accuracy()}),
    "Running": lambda cls: cls(accuracy(), 2),
    "RunningMean": lambda cls: cls(2),
    "RunningSum": lambda cls: cls(2),
    "PermutationInvariantTraining": lambda cls: cls(tm.functional.audio.signal_noise_ratio),
    "SignalDistortionRatio": lambda cls: cls(filter_length=4),
    "MultiScaleStructuralSimilarityIndexMeasure": lambda cls: cls(data_range=1.0, kernel_size=3, betas=(0.5, 0.5)),
    "StructuralSimilarityIndexMeasure": lambda cls: cls(data_range=1.0),
    "MemorizationInformedFrechetInceptionDistance": lambda cls: cls(Features()),
    "MeanAveragePrecision": lambda cls: cls(iou_type=("bbox", "segm")),
    "ROUGEScore": lambda cls: cls(rouge_keys=("rouge1", "rougeL")),
    "NormalizedRootMeanSquaredError": lambda cls: cls("std"),
    "MeanIoU": lambda cls: cls(3),
}


def build(name, cls):
    if name in BUILDERS:
        return BUILDERS[name](cls)
    needed = [p.name for p in inspect.signature(cls.__init__).parameters.values() if p.default is p.empty]
    needed += ["num_classes"] * name.startswith("Multiclass")
    return cls(**{key: ARGUMENTS[key] for key in needed if key in ARGUMENTS})


def calls_for(domain, name, numbers):
    """The arguments of each call that adds the samples of these numbers."""

    def real(salt, *shape):
        seeded = (torch.Generator().manual_seed(100 * salt + int(number)) for number in numbers)
        return torch.stack([torch.rand(shape, generator=generator) for generator in seeded])

    def whole(salt, *shape, below=3):
        return (real(salt, *shape) * below).long()

    def words(salt):
        return [" ".join("abc"[k] * 2 for k in row) for row in whole(salt, 6).tolist()]

    def objects(salt, **more):
        corners, masks = real(salt, 2, 2), real(salt, 2, 6, 6) + 0.3 * real(9 + salt, 2, 6, 6) > 0.6
        rows = zip(torch.cat([corners, corners + 2], -1), masks | (real(7, 2, 6, 6) > 0.3), whole(8, 2), real(5, 2))
        return [dict(zip(["boxes", "masks", "labels", *more], row)) for row in rows]

    def classes():
        return real(1, 3).softmax(1), whole(2)

    def images(channels=3, size=16):
        return real(1, channels, size, size), real(2, channels, size, size)

    special = {
        "BinaryTargetTransformer": lambda: (real(1), real(2)),
        "BootStrapper": lambda: (torch.ones(len(numbers)),),
        "MultitaskWrapper": lambda: tuple({"a": part} for part in classes()),
        "MultioutputWrapper CosineSimilarity": lambda: (real(1, 3), real(2, 3)),
        "KLDivergence JensenShannonDivergence": lambda: (classes()[0], real(2, 3).softmax(1)),
        "ContinuousRankedProbabilityScore": lambda: (real(1, 3), real(2)),
        "MulticlassExactMatch": lambda: (whole(1, 2, below=2), whole(2, 2, below=2)),
        "CalinskiHarabaszScore DaviesBouldinScore DunnIndex": lambda: (real(1, 3), numbers % 2),
        "FleissKappa": lambda: (whole(1, 3, below=5) + 1,),
        "ComplexScaleInvariantSignalNoiseRatio": lambda: (real(1, 4, 5, 2), real(2, 4, 5, 2)),
        "PanopticQuality ModifiedPanopticQuality": lambda: (whole(1, 4, 2), whole(1, 4, 2) * (real(2, 4, 2) > 0.2)),
        "TotalVariation": lambda: images()[:1],
        "PeakSignalNoiseRatioWithBlockedEffect": lambda: images(1),
        "VisualInformationFidelity": lambda: images(1, 41),
        "SpatialDistortionIndex QualityWithNoReference": lambda: (
            real(1, 3, 32, 32),
            {"ms": real(3, 3, 16, 16), "pan": real(4, 3, 32, 32), "pan_lr": real(5, 3, 16, 16)},
        ),
        "Perplexity": lambda: (real(1, 4, 3), whole(2, 4)),
        "BLEUScore SacreBLEUScore CHRFScore TranslationEditRate": lambda: (words(1), [[line] for line in words(2)]),
        "SQuAD": lambda: (
            [{"prediction_text": line, "id": str(n)} for n, line in zip(numbers, words(1))],
            [{"answers": {"text": [line]}, "id": str(n)} for n, line in zip(numbers, words(2))],
        ),
    }
    by_domain = {
        "aggregation": lambda: (real(1),),
        "audio": lambda: (real(1, 2, 32), real(2, 2, 32)),
        "Binary": lambda: (real(1), whole(2, below=2)),
        "Multiclass": classes,
        "Multilabel": lambda: (real(1, 3), whole(2, 3, below=2)),
        "clustering": lambda: (whole(1), whole(2)),
        "detection": lambda: (objects(1, scores=True), objects(2)),
        "image": images,
        "multimodal": lambda: (real(1, 4, 3), real(2, 4, 3)),
        "nominal": lambda: (whole(1), whole(2)),
        "regression": lambda: (real(1), real(2)),
        "retrieval": lambda: (real(1), whole(2, below=2), numbers % 3),
        "segmentation": lambda: (whole(1, 3, 5, 5, below=2), whole(2, 3, 5, 5, below=2)),
        "shape": lambda: (real(1, 4, 3), real(2, 4, 3)),
        "text": lambda: (words(1), words(2)),
        "wrappers": classes,
    }
    if name == "MemorizationInformedFrechetInceptionDistance":
        return [(255 * part, is_real) for part, is_real in zip(images(), (True, False))]
    if name in ("BinaryFairness", "BinaryGroupStatRates"):  # each call needs both groups
        return [(real(1, 2).flatten(), whole(2, 2, below=2).flatten(), torch.arange(2).repeat(len(numbers)))]
    kind = next(key for key in by_domain if key == domain or (domain == "classification" and name.startswith(key)))
    return [next((make for names, make in special.items() if name in names.split()), by_domain[kind])()]


def catalog():
    """Each metric's domain and a new instance, by name."""
    found = {name: (domain, cls) for domain, name, cls in shipped() if name not in BASES | UNTRIED}
    metrics = {name: (domain, build(name, cls)) for name, (domain, cls) in sorted(found.items())}
    tracker = wrappers.MetricTracker(accuracy())
    tracker.increment()
    several = [accuracy(), tm.classification.MulticlassRecall(3), tm.classification.MulticlassAUROC(3)]
    metrics.update(MetricTracker=("wrappers", tracker), MetricCollection=("wrappers", tm.MetricCollection(several)))
    return metrics
