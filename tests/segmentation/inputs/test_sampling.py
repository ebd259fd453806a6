import numpy as np

from tfrobust.segmentation.inputs.sampling import Sampler


def test_rare_classes_are_favoured_and_every_sample_is_still_drawn():
    pixels = np.tile([1000, 0, 0], (50, 1))
    pixels[7, 1] = 100
    sampler = Sampler(
        crops=np.full(50, 0.1), nbytes=np.ones(50, int), class_pixels=pixels, rare_share=0.5
    )
    draws = sampler.draws(0)
    assert len(draws) == len(sampler) == 100
    assert set(draws[:, 0]) == set(range(50))
    assert set(draws[draws[:, 1] == 1, 0]) == {7}
    assert np.sum(draws[:, 1] == 1) > np.sum(draws[:, 1] == 0)


def test_draws_depend_on_the_epoch_alone():
    sampler = Sampler(crops=np.full(9, 2), nbytes=np.ones(9, int), multiple=8)
    third = sampler.draws(3)
    assert len(third) == len(sampler) == 24
    assert not np.array_equal(sampler.draws(4), third)
    np.testing.assert_array_equal(sampler.draws(3), third)


def test_the_crops_of_a_huge_image_are_cut_together():
    samples = Sampler(crops=np.full(5, 20), nbytes=np.full(5, 2**30)).draws(0)[:, 0]
    assert np.count_nonzero(np.diff(samples)) == 4
