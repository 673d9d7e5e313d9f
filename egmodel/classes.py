"""Class names, label groups and reserved class indices."""

CFPD_CLASSES = (
    "background", "t-shirt", "bag", "belt", "blazer", "blouse", "coat", "dress", "face", "hair",
    "hat", "jeans", "legging", "pants", "scarf", "shoe", "shorts", "skin", "skirt", "socks",
    "stocking", "sunglass", "sweater",
)  # fmt: skip
BODY_CLASSES = ("face", "hair", "skin")
LABELS_BY_GROUP = {
    "top": ("t-shirt", "blouse", "sweater"),
    "outerwear": ("blazer", "coat"),
    "dress": ("dress",),
    "bottom": ("jeans", "pants", "legging", "shorts", "skirt"),
    "footwear": ("shoe",),
    "hosiery": ("socks", "stocking"),
    "bag": ("bag",),
    "accessory": ("belt", "hat", "scarf", "sunglass"),
    "body": BODY_CLASSES,
}
_GROUP_BY_LABEL = {label: group for group, labels in LABELS_BY_GROUP.items() for label in labels}
BACKGROUND_INDEX = 0
# Target pixels with this value are excluded from the loss and the metrics.
IGNORE_INDEX = 255


def is_garment(label: str) -> bool:
    """Return whether the class named `label` is neither the background nor a body part."""
    return label != "background" and label not in BODY_CLASSES


def get_garment_ids(classes: tuple[str, ...]) -> list[int]:
    """Return the indices of the garment classes in `classes`."""
    return [index for index, label in enumerate(classes) if is_garment(label)]


def get_label_group(label: str) -> str:
    """Return the key of `LABELS_BY_GROUP` that contains `label`. Any other class is its own group."""
    return _GROUP_BY_LABEL.get(label, label)
