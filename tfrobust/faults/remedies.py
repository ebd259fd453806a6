"""What a user can do about each fault code."""

from __future__ import annotations

REMEDIES = {
    "missing_mask": "Add the mask, or pass --mask-suffix if masks are named by another rule.",
    "missing_image": "Add the image, or remove the mask.",
    "ambiguous_pair": "Keep one file for each name.",
    "excluded": "The file that --exclude names should have only the rows to leave out.",
    "unreadable": "Check that the file exists, is a regular file, and may be read.",
    "empty": "Copy or download the file again.",
    "not_an_image": "Copy or download the file again.",
    "lfs_pointer": "Run `git lfs pull` to fetch the real files.",
    "truncated": "Copy or download the file again.",
    "corrupt": "Copy or download the file again.",
    "too_large": "If the size is real, raise the limit with --max-pixels.",
    "decoder_crash": "Save the file again with another program, or remove it.",
    "multi_page": "Give each stack a mask stack of the same length, or split it into files.",
    "channel_mismatch": "Save every image with the same bands.",
    "depth_mismatch": "Save every image at the same depth and in the same units.",
    "missing_decoder": "Install what is named, or save the files in another format.",
    "no_valid_pixels": "Label the pair, or remove it.",
    "size_mismatch": "Save each mask at the size of its image.",
    "blended_mask": "Export the masks again as PNG, resized by nearest neighbour only.",
    "label_out_of_range": "Pass the value as --ignore-label, or list it as a class in --classes.",
    "bad_annotation": "Mend the shape in the tool that made it, and export it again.",
    "no_area": "Draw them as polygons if they are meant to be learned.",
    "stray_pixels": "Nothing to do, unless they are a class: then list it in --classes.",
    "mask_scale": "Check in the audit's --html that the masks line up with the images.",
    "class_overlap": "Check that the classes are meant to overlap.",
    "object_numbers": "Pass --binary if every non-zero value is one class, or else --classes.",
    "axes_mismatch": "Check in the audit's --html that the mask lines up with the volume.",
    "unknown_name": "Check that the data set is complete, and that the list belongs to it.",
    "outlier": "Check the image's units, and tag any fill value as nodata.",
    "wrong_extension": "Rename the file if other programs must read it.",
    "jpeg_padding": "Nothing to do: the pixels are whole.",
    "exif_orientation": "Check that the mask lines up with the image.",
    "nodata": "Nothing to do: these pixels are left out of the loss and the statistics.",
    "mixed_depth": "Save every image at the same depth, or check that this scaling is right.",
    "constant_image": "Remove the pair if the image is blank by mistake.",
    "duplicate": "Remove the copies, unless they are meant to weigh more.",
    "near_duplicate": "Keep such pictures in one split, as --group-by does, or remove the copies.",
    "split_leak": "Remove the image from one split, or the scores will flatter the model.",
    "lossy_mask": "Save masks as PNG to keep their edges exact.",
    "rare_label": "Check that the value is a class and not a slip.",
    "empty_mask": "Check that the image really shows background alone.",
    "undeclared_class": "Add the value to the class list, or pass it as --ignore-label.",
    "input_error": "Repair these inputs, or the function that loads them.",
    "shape_mismatch": "Resize the samples to one shape, or use padded_batch or ragged_batch.",
    "step_error": "Check that the labels and shapes fit the model and its loss.",
    "non_finite": "Check the data for NaN, infinity and labels out of range, "
    "or lower the learning rate.",
    "outage": "Check the disk or the network that holds the data, or raise outage_seconds.",
    "spike": "Check the range of these samples' values, or raise spike_factor.",
    "diverged": "Lower the learning rate and run it again, or set max_rewinds to have it halved.",
    "out_of_memory": "Free some memory, or use a smaller batch or smaller images.",
    "checkpoint_damaged": "Check the disk that holds the checkpoints.",
    "checkpoint_failed": "Free some space, or check that the folder may be written.",
}


def remedy_for(code: str) -> str:
    """Returns the advice for a fault code, or an empty string for an unknown one."""
    return REMEDIES.get(code, "")
