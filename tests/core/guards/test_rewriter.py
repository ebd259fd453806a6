"""A pipeline that is already built loses only its bad samples, and names them."""

import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.core.guards.files import (
    decode,
    decode_pair,
    empty,
    numbers,
    read,
    unknown_step,
    write_image,
    write_pairs,
)
from tfrobust import FaultPolicy, TooManyFaults, UsageError, guarded_map

Dataset = tf.data.Dataset
slices = Dataset.from_tensor_slices


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path)


@pytest.fixture
def no_global_seed():
    tf.random.set_seed(None)


def without(*bad, count=12):
    return [number for number in range(count) if number not in bad]


def test_bad_files_cost_themselves_alone_and_the_order_is_kept(pairs, tmp_path):
    images, masks = pairs

    def pipeline():
        files = Dataset.list_files(str(tmp_path / "??.png"), seed=1).shuffle(5, seed=2).repeat(2)
        return files.map(decode_pair, tf.data.AUTOTUNE).batch(4).prefetch(1)

    clean = [int(n) for image, _ in pipeline() for n in image[:, 0, 0, 0]]
    empty(images[2])
    os.truncate(masks[5], 40)
    os.remove(masks[7])
    write_image(images[9], 9, width=5)

    batches, faults, source = read(pipeline())

    assert numbers(batches, 0) == numbers(batches, 1) == [n for n in clean if n not in (2, 5, 7, 9)]
    assert {batch.size for batch in batches} == {4}
    assert {fault.path: fault.code for fault in faults} == {
        images[2]: "input_error",
        masks[5]: "input_error",
        masks[7]: "input_error",
        images[9]: "shape_mismatch",
    }
    assert [each.path for each in batches[0].samples] == [
        images[n] for n in numbers(batches[:1], 0)
    ]
    assert (source.account.dropped, source.length, source.account.total) == (8, 6, 12)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("odd", [0, 5, 11])
def test_a_sample_of_another_shape_costs_itself(pairs, odd, declared):
    def load(path):
        image = decode(path)
        image.set_shape((4, 4, 1) if declared else None)
        return image

    write_image(pairs[0][odd], odd, width=6)
    batches, (fault,), _ = read(slices(pairs[0]).map(load).batch(2))
    assert numbers(batches) == without(odd)
    assert fault.path == pairs[0][odd] and "4x6x1" in fault.message and "4x4x1" in fault.message


def test_shapes_that_differ_by_design_stop_at_the_limit_unless_they_are_batched_for_it():
    varied = Dataset.range(60).map(lambda n: tf.fill([1 + n % 3], n))
    with pytest.raises(TooManyFaults, match=r"(?s)shape is \(\d\).*padded_batch or ragged_batch"):
        read(varied.batch(4))
    sorted_by_shape = Dataset.range(60).map(lambda n: tf.fill([1 + n // 20], n)).batch(4)
    for dataset in (
        varied.padded_batch(4),
        varied.ragged_batch(4),
        varied.batch(1),
        sorted_by_shape,
    ):
        batches, faults, _ = read(dataset)
        assert (numbers(batches), faults) == (list(range(60)), [])


BRANCH_ENDINGS = {
    "map": lambda branch: branch,
    "ignore_errors": lambda branch: branch.ignore_errors(),
    "cache": lambda branch: branch.cache(),
    "shuffle": lambda branch: branch.shuffle(5, seed=1),
    "batch": lambda branch: branch.batch(3).prefetch(1),
    "batch and map": lambda branch: branch.batch(3).prefetch(1).map(lambda batch: batch[:, :2]),
}


@pytest.mark.parametrize("ending", [*BRANCH_ENDINGS, "guarded_map"])
def test_zipped_images_and_masks_stay_in_step(pairs, ending):
    empty(pairs[0][1], pairs[1][6])
    if ending == "guarded_map":
        branches = [guarded_map(slices(paths), decode) for paths in pairs]
    else:
        branches = [BRANCH_ENDINGS[ending](slices(paths).map(decode)) for paths in pairs]
    zipped = Dataset.zip(tuple(branches))
    batches, faults, _ = read(zipped if "batch" in ending else zipped.batch(3))
    assert numbers(batches, 0) == numbers(batches, 1)
    assert sorted(numbers(batches, 0)) == without(1, 6)
    assert {fault.path for fault in faults} == {pairs[0][1], pairs[1][6]}


def test_a_zip_that_cannot_be_kept_in_step_stops_with_advice(pairs):
    def zipped(ending):
        return Dataset.zip(tuple(ending(slices(paths).map(decode)) for paths in pairs))

    def scaled(branch):
        return branch.batch(3).map(lambda batch: batch[:, :2]).prefetch(1)

    assert numbers(read(zipped(lambda branch: unknown_step(scaled(branch))))[0], 1) == without()
    with pytest.raises(UsageError, match="Zip the file names first"):
        read(zipped(lambda branch: unknown_step(scaled(branch.ignore_errors()))))
    empty(pairs[0][4])
    with pytest.raises(UsageError, match=r"(?s)Input is empty.*Zip the file names first"):
        read(zipped(lambda branch: unknown_step(scaled(branch))))


@pytest.mark.parametrize("ignoring", [False, True])
def test_a_repeated_pipeline_of_bad_files_ends(pairs, ignoring):
    empty(*pairs[0][:3])
    loaded = slices(pairs[0][:3]).repeat().map(decode)
    with pytest.raises(TooManyFaults, match="101 samples in a row"):
        read((loaded.ignore_errors() if ignoring else loaded).batch(2))


def test_a_fault_does_not_move_the_cut_between_take_and_skip(pairs):
    empty(pairs[0][3])
    loaded = slices(pairs[0]).map(decode)
    assert numbers(read(loaded.take(8).batch(4))[0]) == without(3, count=8)
    assert numbers(read(loaded.skip(8).batch(4))[0]) == [8, 9, 10, 11]


def test_a_split_of_one_unseeded_order_stays_a_split(pairs, no_global_seed):
    loaded = slices(pairs[0]).shuffle(12, reshuffle_each_iteration=False).map(decode)
    halves = [numbers(read(half.batch(4))[0]) for half in (loaded.take(6), loaded.skip(6))]
    assert sorted(halves[0] + halves[1]) == without()


def test_an_unseeded_order_after_loading_is_the_one_that_the_user_sees(pairs, no_global_seed):
    frozen = slices(pairs[0]).map(decode).shuffle(12, reshuffle_each_iteration=False).batch(4)
    own = [int(image[0, 0, 0]) for batch in frozen for image in batch]
    empty(pairs[0][7])
    batches, (fault,), _ = read(frozen)
    assert (numbers(batches), fault.path) == ([n for n in own if n != 7], pairs[0][7])


def test_whole_batches_that_lose_a_row_are_filled_from_the_next():
    texts = slices([*map(str, range(5)), "five", *map(str, range(6, 32))])
    batches, (fault,), _ = read(texts.batch(8, drop_remainder=True).map(tf.strings.to_number))
    assert (numbers(batches), fault.item) == (without(5, count=25), 5)
    assert [sample.item for batch in batches for sample in batch.samples] == numbers(batches)


def test_a_line_before_a_window_is_located(tmp_path):
    (tmp_path / "series.txt").write_text("0\n1\nx\n3\n4")
    values = tf.data.TextLineDataset(str(tmp_path / "series.txt")).map(tf.strings.to_number)
    batches, (fault,), _ = read(values.window(2).flat_map(lambda each: each.batch(2)).batch(2))
    assert (numbers(batches), fault.item) == ([0, 3], 3)


def test_a_map_after_batch_loses_only_the_bad_rows():
    texts = ["0", "1", "two", "3", "4", "5"]
    batches, (fault,), source = read(slices(texts).batch(3).map(tf.strings.to_number))
    assert (numbers(batches), source.account.dropped) == ([0, 1, 3, 4, 5], 1)
    assert [each.item for batch in batches for each in batch.samples] == [0, 1, 3, 4, 5]
    assert "element 2" in fault.message


def test_ids_that_become_paths_are_named_and_other_steps_are_kept(pairs):
    empty(pairs[0][2], pairs[0][10])
    table = tf.constant(pairs[0])
    first = Dataset.range(8).map(lambda n: table[n]).map(decode)
    second = slices(pairs[0][8:]).flat_map(lambda path: Dataset.from_tensors(decode(path)))
    joined = first.concatenate(second).batch(2).unbatch().filter(lambda x: x[0, 0, 0] != 5)
    batches, faults, _ = read(joined.enumerate().batch(4))
    assert numbers(batches, 1) == without(2, 5, 10)
    assert [fault.path for fault in faults] == [pairs[0][2], pairs[0][10]]


def test_a_changed_closure_is_not_picked_up(pairs):
    offset = 0
    dataset = slices(pairs[0]).map(lambda path: decode(path) + offset).batch(4)
    offset = 100
    assert numbers(read(dataset)[0]) == without()


def test_a_pipeline_that_cannot_be_rewritten_skips_batches_and_says_so_once(pairs, capsys):
    empty(pairs[0][1], pairs[0][9])
    batches, faults, _ = read(slices(pairs[0]).map(decode).batch(4).apply(unknown_step))
    assert {4, 5} <= set(numbers(batches)) and not {1, 9} & set(numbers(batches))
    assert [fault.stage for fault in faults] == ["batch", "batch"]
    assert capsys.readouterr().err.count("falls back to skipping whole batches") == 1


@pytest.mark.parametrize("error", [ValueError, OSError, KeyError, MemoryError])
def test_a_python_exception_in_a_map_is_named(error):
    def load(number):
        if number == 3:
            raise error("planted")
        return number

    dataset = Dataset.range(6).map(lambda n: tf.numpy_function(load, [n], tf.int64)).batch(2)
    batches, (fault,), _ = read(dataset)
    assert numbers(batches) == without(3, count=6)
    assert fault.message.startswith(f"element 3 (3): {error.__name__}: ")
    assert "Traceback" not in fault.message


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (NameError, tf.errors.OpError)]
)
def test_interrupts_and_bugs_in_a_map_are_raised(error, raised):
    def load(number):
        if number == 3:
            raise error("planted")
        return number

    with pytest.raises(raised):
        read(Dataset.range(6).map(lambda n: tf.numpy_function(load, [n], tf.int64)).batch(2))


def test_a_passing_error_costs_nothing():
    failures = [3]

    def load(number):
        if number in failures:
            raise OSError(f"planted {failures.pop()}")
        return number

    dataset = Dataset.range(6).map(lambda n: tf.numpy_function(load, [n], tf.int64)).batch(2)
    assert (numbers(read(dataset)[0]), failures) == (without(count=6), [])


def test_a_generator_that_raises_is_recorded_and_its_samples_are_kept():
    def generate():
        yield from range(5)
        raise OSError("planted")

    dataset = Dataset.from_generator(generate, output_signature=tf.TensorSpec((), tf.int64))
    batches, (fault,), _ = read(dataset.batch(3))
    assert numbers(batches) == [0, 1, 2, 3, 4]
    assert "what it had left to give is lost: OSError: planted" in fault.message


def test_the_file_that_ended_a_generator_is_named(pairs):
    empty(pairs[0][2])
    images = (np.asarray(Image.open(path)) for path in pairs[0])
    dataset = Dataset.from_generator(
        lambda: images, output_signature=tf.TensorSpec((4, 4), "uint8")
    )
    assert [fault.path for fault in read(dataset.batch(3))[1]] == [pairs[0][2]]


def test_a_source_that_fails_for_ever_ends(tmp_path):
    missing = unknown_step(tf.data.TextLineDataset(str(tmp_path / "absent.txt")))
    with pytest.raises(TooManyFaults, match=r"absent\.txt"):
        read(missing.map(tf.strings.to_number).ignore_errors().batch(2))


def test_a_locked_cache_is_a_usage_error_that_names_the_lock(tmp_path):
    (tmp_path / "cache_0.lockfile").write_text("Created at: 1")
    with pytest.raises(UsageError, match=r"cache_0\.lockfile.*delete that file"):
        read(Dataset.range(9).cache(str(tmp_path / "cache")).batch(2))


def test_a_file_cache_is_filled_without_the_bad_samples(pairs, tmp_path):
    empty(pairs[0][3])
    cached = slices(pairs[0]).map(decode).cache(str(tmp_path / "cache")).batch(4)
    batches, (fault,), _ = read(cached)
    assert (numbers(batches), fault.path) == (without(3), pairs[0][3])
    assert [int(image[0, 0, 0]) for batch in cached for image in batch] == without(3)


REGROUPINGS = {
    "sample": lambda d: Dataset.sample_from_datasets([d.take(5), d.skip(5)], seed=1).batch(3),
    "choose": lambda d: Dataset.choose_from_datasets(
        [d.shard(2, 0), d.shard(2, 1)], Dataset.range(2).repeat()
    ).batch(3),
    "bucket": lambda d: d.bucket_by_sequence_length(
        lambda image: tf.cast(image[0, 0, 0], tf.int32), [6], [2, 4]
    ),
    "rebatch": lambda d: d.batch(5).rebatch(3),
    "unbatch": lambda d: d.batch(5).unbatch().shuffle(5).batch(3),
    "take_while": lambda d: d.take_while(lambda image: image[0, 0, 0] < 99).batch(3),
}


@pytest.mark.parametrize("name", REGROUPINGS)
def test_samples_keep_their_names_through_steps_that_regroup_them(pairs, name):
    empty(pairs[0][7])
    batches, (fault,), _ = read(REGROUPINGS[name](slices(pairs[0]).map(decode)))
    assert (sorted(numbers(batches)), fault.path) == (without(7), pairs[0][7])
    paths = [sample.path for batch in batches for sample in batch.samples]
    assert paths == [pairs[0][number] for number in numbers(batches)]


def test_a_map_inside_interleave_is_guarded(pairs):
    empty(pairs[0][7])

    def labelled(path, number):
        return Dataset.from_tensors(path).map(lambda each: (decode(each), number))

    batches, (fault,), _ = read(slices((pairs[0], np.arange(12))).interleave(labelled, 3).batch(4))
    assert numbers(batches, 0) == numbers(batches, 1) == without(7)
    assert fault.path == pairs[0][7]


def test_the_limit_is_a_share_of_the_whole_set():
    def load(bad):
        return Dataset.range(80).map(lambda n: tf.gather(np.arange(80), n - bad)).batch(4)

    assert len(read(load(20))[1]) == 20
    with pytest.raises(TooManyFaults, match=r"21 of 80 samples \(26%\)"):
        read(load(21))


@pytest.mark.costly
def test_the_limit_counts_samples_and_not_their_files_or_batches(pairs):
    def parse(texts):
        return tf.strings.to_number(texts)

    def records(path):
        return slices(["x" if number % 20 == 0 else "1" for number in range(40)])

    expanded = slices(pairs[0]).interleave(records, 2)
    for dataset in (expanded.map(parse).batch(8), expanded.batch(32).map(parse)):
        batches, faults, _ = read(dataset)
        assert (len(numbers(batches)), len(faults)) == (456, 24)
    with pytest.raises(TooManyFaults):
        read(slices(["x"] * 5).batch(3).repeat().map(parse), FaultPolicy(1, 10))


def test_a_sample_may_hold_a_tensor_without_elements():
    parsed = slices(["1", "x", "3"]).map(lambda text: (tf.strings.to_number(text), tf.zeros([0])))
    (batch,), faults, _ = read(parsed.shuffle(1).batch(2), FaultPolicy(1))
    values, nothing = batch.data
    assert (list(values), nothing.shape, len(faults)) == ([1, 3], (2, 0), 1)


def test_a_zip_that_cannot_fail_does_not_stop_the_fallback(pairs):
    empty(pairs[0][1])
    named = Dataset.zip((slices(pairs[0]), Dataset.range(12)))
    batches, faults, _ = read(
        named.map(lambda path, n: (decode(path), n)).batch(4).apply(unknown_step)
    )
    assert numbers(batches, 0) == numbers(batches, 1) != [] and len(faults) == 1


def test_a_sample_too_long_for_its_padding_costs_itself():
    varied = Dataset.range(8).map(lambda n: tf.fill([tf.where(n == 2, 9, 3)], n))
    batches, (fault,), _ = read(varied.padded_batch(4, [4]))
    assert (numbers(batches), fault.code) == (without(2, count=8), "shape_mismatch")


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("seed", range(3))
def test_small_elements_share_a_run_and_still_fail_alone(seed, calls):
    random, tried = np.random.default_rng(seed), []
    bad = {0, 31, 32, 69, *np.flatnonzero(random.random(70) < 0.3).tolist()}

    def load(number):
        tried.append(int(number))
        if number in bad:
            raise OSError("planted")
        return number

    dataset = Dataset.range(70).map(
        lambda n: tf.ensure_shape(tf.numpy_function(load, [n], tf.int64), []), calls
    )
    batches, faults, source = read(dataset.batch(4), FaultPolicy(max_fault_fraction=1))
    good = [number for number in range(70) if number not in bad]
    assert numbers(batches) == good
    assert [int(fault.message.split()[1]) for fault in faults] == sorted(bad)
    assert (sorted(tried), source.account.dropped) == (sorted([*good, *bad, *bad]), len(bad))


def test_a_short_batch_that_is_padded_to_a_fixed_size_passes_a_later_guard():
    padded = Dataset.range(7).batch(3).map(lambda rows: tf.reshape(tf.tile(rows, [3])[:3], [3]))
    batches, faults, _ = read(padded.prefetch(1).map(lambda rows: tf.gather(tf.range(7), rows)))
    assert (numbers(batches), faults) == ([0, 1, 2, 3, 4, 5, 6, 6, 6], [])
