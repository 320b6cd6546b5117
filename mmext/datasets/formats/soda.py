"""SODA-A: a JSON file per image, laid out like COCO's, with a ``poly`` in each annotation."""

from collections.abc import Callable, Sequence

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from .base import LabelFile, RawObject, polygon, stated_size
from .coco import category_names, category_of, read_categories
from .json_values import numbers, read_json
from .label_format import LabelFormat
from .sample import FileSample


@LABEL_FORMATS.register_module("soda")
class Soda(LabelFormat):
    """A tag is the category's name. The tiles that the data set's own script cuts are read too."""

    suffixes = (".json",)
    lists_classes = True
    reserved_names = ("ignore",)

    def recognise(self, sample: FileSample) -> int:
        keys = sample.keys
        if "annotations[" not in keys or {"segmentation", "bbox"} & keys:
            return False
        return bool({"images{", "poly[", "ori_id"} & keys) and sample.start.count("file_name") < 2

    def read(self, file: LabelFile) -> None:
        content = read_json(file.path)
        if not isinstance(content, dict) or not all(
            isinstance(content.get(key), list) for key in ("annotations", "categories")
        ):
            raise UserError(
                f"{file.path}: not a file of SODA-A, as it lacks a list of annotations or of "
                "categories. Correct it, or move it away."
            )
        file.unit = "annotation"
        image = content["images"] if isinstance(content.get("images"), dict) else content
        file.stated_size = stated_size(image.get("width"), image.get("height"))
        read_categories(file, content["categories"])
        for position, entry in enumerate(content["annotations"], start=1):
            with file.at(position):
                is_tile = isinstance(entry, dict) and "cat_id" in entry
                name = category_of(file, entry, "cat_id" if is_tile else "category_id")
                if name in self.reserved_names:
                    file.leave_out(position, "region to ignore")
                else:
                    outline = polygon(numbers(entry.get("poly"), "poly"), "poly")
                    file.objects.append(RawObject(outline, (name,), position))

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return category_names(files())
