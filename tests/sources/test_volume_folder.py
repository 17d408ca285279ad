import gzip
import itertools

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import genloader as gl
from genloader.sources import VolumeFolder

VALUES = np.random.default_rng(0).integers(0, 99, (4, 5, 6)).astype("int16")
GRID = np.diag([1.0, 2, 3, 1])


def save(path, values=VALUES, affine=GRID, kind=nib.Nifti1Image, units="mm"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = kind(values, affine)
    image.header.set_xyzt_units(units)
    nib.save(image, path)
    return path


def test_every_orientation_is_turned_as_nibabel_turns_it(tmp_path, read):
    for number, (axes, signs) in enumerate(
        itertools.product(itertools.permutations(range(3)), itertools.product([1, -1], repeat=3))
    ):
        save(tmp_path / f"{number:02}.nii", affine=GRID[:, [*axes, 3]] * [*signs, 1])
    expected = [nib.as_closest_canonical(nib.load(path)).get_fdata().T for path in sorted(tmp_path.iterdir())]
    np.testing.assert_equal([volume[..., 0] for volume in read(VolumeFolder(tmp_path))], expected)


def test_a_file_that_states_no_orientation_is_not_mirrored(tmp_path, read):
    save(tmp_path / "a.nii", affine=None)
    np.testing.assert_array_equal(read(VolumeFolder(tmp_path))[0][..., 0], VALUES.T)


def test_a_mask_stored_in_another_orientation_lies_on_its_volume(tmp_path):
    save(tmp_path / "images/liver_1_0000.nii.gz")
    mask = nib.Nifti1Image(VALUES.astype("float32"), GRID).as_reoriented([[2, -1], [0, 1], [1, -1]])
    save(tmp_path / "masks/liver_1.nii", mask.get_fdata(), mask.affine, nib.Nifti2Image)
    with gl.Batches(VolumeFolder(tmp_path / "images", tmp_path / "masks"), workers=1) as batches:
        ((volumes, masks),) = batches
    assert (volumes.dtype, masks.dtype) == ("float32", "int32")
    np.testing.assert_equal((volumes[0, ..., 0], masks[0]), (VALUES.T, VALUES.T))


@pytest.mark.parametrize("shape", [(4, 5, 2, 3), (4, 5, 2, 1, 3)])
def test_a_further_axis_holds_the_channels(shape, tmp_path, read):
    save(tmp_path / "a.nii", VALUES.reshape(shape))
    np.testing.assert_array_equal(read(VolumeFolder(tmp_path))[0], VALUES.reshape(4, 5, 2, 3).transpose(2, 1, 0, 3))


def test_scaled_and_big_endian_values_are_those_of_nibabel(tmp_path, read):
    image = nib.Nifti1Image(VALUES * 0.37 - 1024, GRID, nib.Nifti1Header(endianness=">"), dtype="int16")
    nib.save(image, tmp_path / "a.nii")
    expected = nib.load(tmp_path / "a.nii").get_fdata().T
    np.testing.assert_allclose(read(VolumeFolder(tmp_path))[0][..., 0], expected, rtol=1e-6)


@pytest.mark.parametrize(("units", "scale"), [("mm", 1), ("meter", 0.001), ("micron", 1000)])
def test_spacing_resamples_both_as_scipy_does(units, scale, tmp_path, read):
    for folder in "images", "masks":
        save(tmp_path / folder / "a.nii", affine=GRID * [scale, scale, scale, 1], units=units)
    ((volume, mask),) = read(VolumeFolder(tmp_path / "images", tmp_path / "masks", spacing=(9, 1, 1 / 3)))
    linear, nearest = (ndimage.zoom(VALUES.T, (1 / 3, 2, 3), float, n, "nearest", grid_mode=True) for n in (1, 0))
    np.testing.assert_allclose(volume[..., 0], linear, atol=1e-3)
    np.testing.assert_array_equal(mask, nearest)


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (VALUES[1:], GRID, "has shape"),
        (VALUES, np.eye(4), "mm off"),
        (VALUES, GRID * [-1, 1, 1, 1], "mm off"),
        (VALUES / 99, GRID, "whole numbers"),
        (VALUES * np.nan, GRID, "whole numbers"),
        (np.stack([VALUES] * 2, -1), GRID, "2 channels"),
    ],
)
def test_a_mask_that_does_not_suit_is_named(values, affine, cause, tmp_path, read):
    save(tmp_path / "images/a.nii")
    save(tmp_path / "masks/a.nii", values, affine)
    with pytest.raises(ValueError, match=f"masks.+a.nii.*{cause}"):
        read(VolumeFolder(tmp_path / "images", tmp_path / "masks"))


def wrong_checksum(data):
    packed = gzip.compress(data)
    return packed[:-8] + bytes(4) + packed[-4:]


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("a.nii", lambda data: b"", "truncated"),
        ("a.nii", lambda data: data[:-9], "truncated"),
        ("a.nii", lambda data: b"x" * 999, "not in the NIfTI format"),
        ("a.nii", lambda data: data[:42] + b"\xff\x7f" * 3 + data[48:], "limit"),
        ("a.nii", lambda data: data[:70] + b"\x07\x07" + data[72:], "damaged"),
        ("a.nii", lambda data: data[:280] + bytes(48) + data[328:], "damaged"),
        ("a.nii.gz", lambda data: gzip.compress(data)[:-20], "truncated"),
        ("a.nii.gz", wrong_checksum, "damaged"),
    ],
)
def test_a_damaged_file_fails_alone(name, spoil, cause, tmp_path, outcomes):
    (tmp_path / name).write_bytes(spoil(save(tmp_path / "b.nii").read_bytes()))
    error, volume = outcomes(VolumeFolder(tmp_path))
    assert name in str(error) and cause in str(error)
    assert volume.shape == (6, 5, 4, 1)


def test_a_spacing_that_gives_too_many_voxels_is_refused(tmp_path, read):
    save(tmp_path / "a.nii")
    with pytest.raises(ValueError, match="larger spacing"):
        read(VolumeFolder(tmp_path, spacing=0.001))


def test_volumes_in_another_format_are_not_passed_over(tmp_path):
    save(tmp_path / "a.nii").with_name("b.nrrd").touch()
    with pytest.raises(ValueError, match=r"b\.nrrd"):
        VolumeFolder(tmp_path)


def test_a_saved_preprocessor_reads_a_new_volume(tmp_path, read):
    path, _ = save(tmp_path / "images/a.nii.gz"), save(tmp_path / "masks/a.nii")
    source = VolumeFolder(tmp_path / "images", tmp_path / "masks", spacing=2)
    gl.Preprocessor(source).save(tmp_path / "model")
    batch = gl.Preprocessor.load(tmp_path / "model")([path, path.read_bytes()])
    np.testing.assert_array_equal(batch, [read(source)[0][0]] * 2)
