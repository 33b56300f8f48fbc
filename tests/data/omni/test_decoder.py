import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from hyper_parallel.data.constants import ONLINE_SOURCE_PATH_KEY
from hyper_parallel.data.errors import ConfigError, RecordError
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.omni.demo import write_tone, write_video
from hyper_parallel.data.omni.references import MediaLocator, MediaReference
from tests.data.omni.media import chat, encoded, noise, write_records
from tests.versions import is_older


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_out_upright(format, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        noise(12, 8).save(tmp_path / "image", format, exif=exif)
        reference = MediaReference("image", str(tmp_path / "image"))
        with open(tmp_path / "image", "rb") as file:
            expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        assert MediaDecoder().image_shape(reference) == ((12, 8) if orientation > 4 else (8, 12))
        assert np.array_equal(MediaDecoder().image(reference), expected)


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return encoded(image, **info)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 77)), (77, 77, 77)),
        (encoded(Image.new("I;16", (4, 4), 77 * 257)), (77, 77, 77)),
        (encoded(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (palette(), (10, 20, 30)),
        (palette(transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=["grey", "16-bit", "1-bit", "palette", "clear-palette", "alpha", "grey-alpha", "cmyk"],
)
def test_every_image_mode_becomes_rgb(data, colour):
    assert MediaDecoder().image(MediaReference("image", data)).getpixel((0, 0)) == colour


def test_a_header_is_read_without_the_pixels():
    reference = MediaReference("image", encoded(noise(60, 40))[:200])
    assert MediaDecoder().image_shape(reference) == (40, 60)
    with pytest.raises(RecordError, match="cannot be decoded"):
        MediaDecoder().image(reference)
    with pytest.raises(RecordError, match=r"60 x 40, over data\.max_pixels"):
        MediaDecoder(max_pixels=2399).image_shape(reference)


def counting_video(path, count, rate, codec="mpeg4"):
    write_video(path, [Image.new("RGB", (32, 16), (4 * number,) * 3) for number in range(count)], rate, codec)
    return MediaReference("video", str(path))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "mpeg4"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")]
)
@pytest.mark.parametrize(
    ("rate", "options", "numbers"),
    [
        (20, {}, [0, 10, 20, 30, 40, 50]),
        (20, {"max_frames": 4}, [0, 15, 30, 45]),
        (20, {"fps": 0.01}, [0]),
        (1, {"max_frames": 3}, [0, 20, 40]),
    ],
)
def test_video_is_sampled_by_rate_under_a_frame_cap(tmp_path, name, codec, rate, options, numbers):
    reference, decoder = counting_video(tmp_path / name, 60, rate, codec), MediaDecoder(**options)
    assert decoder.video_shape(reference) == (len(numbers), 16, 32)
    assert [round(np.mean(frame) / 4) for frame in decoder.frames(reference)] == numbers


@pytest.mark.skipif(is_older("av", "18.1"), reason="older releases may be unable to write a rotation")
def test_a_rotated_video_comes_out_upright(tmp_path):
    image = Image.new("RGB", (32, 16))
    image.paste("white", (16, 0, 32, 16))
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=2)
        stream.width, stream.height = image.size
        stream.set_display_rotation(90)
        for frame in (av.VideoFrame.from_image(image), None):
            container.mux(stream.encode(frame))
    (frame,) = map(np.asarray, MediaDecoder().frames(MediaReference("video", str(tmp_path / "a.mp4"))))
    assert frame.shape == (32, 16, 3) and frame[:14].min() > 200 and frame[18:].max() < 50


def transcode(source, target, codec):
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream(codec, rate=48000, layout="stereo")
        for frame in [*reader.decode(audio=0), None]:
            writer.mux(stream.encode(frame))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", None),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.ogg", "libopus"),
        ("a.m4a", "aac"),
        ("a.aac", "aac"),
        ("a.webm", "libopus"),
    ],
)
def test_audio_is_resampled_and_mixed_to_mono(tmp_path, name, codec):
    write_tone(tmp_path / "a.wav", 440, 1.0, 48000, gains=(0.6, 0.2))
    if codec:
        transcode(tmp_path / "a.wav", tmp_path / name, codec)
    reference = MediaReference("audio", str(tmp_path / name))
    samples = MediaDecoder().audio(reference, 16000)
    assert len(samples) == MediaDecoder().audio_shape(reference, 16000) == pytest.approx(16000, abs=800)
    assert np.abs(np.fft.rfft(samples[:16000], 16000)).argmax() == 440
    assert samples[2000:14000].std() * 2**0.5 == pytest.approx(0.4, abs=0.02)


def test_long_cut_and_wrong_files_are_refused(tmp_path):
    video = counting_video(tmp_path / "a.mp4", 20, 2)
    with pytest.raises(RecordError, match=r"data\.max_seconds"):
        MediaDecoder(max_seconds=9).video_shape(video)
    with pytest.raises(RecordError, match=r"data\.max_pixels"):
        MediaDecoder(max_pixels=500).video_shape(video)
    with pytest.raises(RecordError, match="no audio stream"):
        MediaDecoder().audio_shape(video._replace(modality="audio"), 16000)
    with pytest.raises(RecordError, match="cannot be decoded"):
        MediaDecoder().video_shape(MediaReference("video", b"not a video"))
    write_video(tmp_path / "a.mkv", [noise(64, 64, seed) for seed in range(20)], 2)
    data = (tmp_path / "a.mkv").read_bytes()
    with pytest.raises(RecordError, match="before its header says"):
        list(MediaDecoder().frames(MediaReference("video", data[: len(data) // 2])))
    write_tone(tmp_path / "a.wav", 440, 3.0, 48000, gains=(0.5, 0.5))
    transcode(tmp_path / "a.wav", tmp_path / "a.flac", "flac")
    data = (tmp_path / "a.flac").read_bytes()
    with pytest.raises(RecordError, match="cannot be decoded"):
        MediaDecoder().audio(MediaReference("audio", data[: len(data) // 2]), 16000)


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": float("nan")}, {"max_frames": 0}, {"max_seconds": "1"}])
def test_bad_limits_are_refused_at_construction(options):
    with pytest.raises(ConfigError):
        MediaDecoder(**options)


@pytest.mark.parametrize(
    ("home", "allowed", "value", "expected"),
    [
        ("/corpus/a.jsonl", None, "../media/x.png", "/media/x.png"),
        ("/corpus/a.jsonl", None, "file:///media/x.png", "/media/x.png"),
        ("/corpus/a.jsonl", None, "data:image/png;base64,YWJj", b"abc"),
        ("/corpus/a.jsonl", None, {"bytes": b"abc", "path": "x.png"}, b"abc"),
        ("/corpus/a.jsonl", None, "memory://own/x.png", None),
        ("/corpus/a.jsonl", ["memory://own/pics"], "memory://own/pics/x.png", "memory://own/pics/x.png"),
        ("/corpus/a.jsonl", ["memory://own/pics"], "memory://own/pics2/x.png", None),
        ("/corpus/a.jsonl", ["memory://own/pics"], "memory://own/pics/%2e%2e/x.png", None),
        ("memory://own/set/a.jsonl", None, "../../../x.png", "memory://own/x.png"),
        ("memory://own/set/a.jsonl", None, "memory://own/x.png", "memory://own/x.png"),
        ("memory://own/set/a.jsonl", None, "memory://owner/x.png", None),
        ("memory://own/set/a.jsonl", None, "memory://own/x::memory://other/x.png", None),
        ("memory://own/set/a.jsonl", None, "/media/x.png", None),
        ("memory://own/set/a.jsonl", True, "memory://other/x.png", "memory://other/x.png"),
    ],
)
def test_a_record_names_only_its_own_store_and_what_is_allowed(home, allowed, value, expected):
    locate = partial(MediaLocator(allowed).locate, {ONLINE_SOURCE_PATH_KEY: home}, "image", value)
    if expected is None:
        with pytest.raises(RecordError):
            locate()
    else:
        assert locate().source == expected


def test_a_url_is_fetched_only_once_it_is_allowed(tmp_path, build):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    noise(56, 56).save(tmp_path / "a.png")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            path = write_records(tmp_path / "a.jsonl", [chat("<image>", "Noise.", images=[f"{site}/a.png"])])
            with pytest.raises(RecordError, match=r"line 1 of .*a\.jsonl.*data\.allow_urls"):
                build(path)
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{site}/a.ts\n#EXT-X-ENDLIST\n"
            (tmp_path / "a.m3u8").write_text(playlist)
            with pytest.raises(RecordError, match="cannot be decoded"):
                MediaDecoder().video_shape(MediaReference("video", str(tmp_path / "a.m3u8")))
            assert requests == []
            assert build(path, allow_urls=[site])[0]["image_grid_thw"].tolist() == [[1, 4, 4]]
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "flags", ["frag_keyframe", "frag_every_frame", "frag_keyframe+empty_moov", "dash+global_sidx", "cmaf"]
)
@pytest.mark.parametrize(("rate", "options"), [(20, {}), (1, {"max_frames": 3}), (1, {"max_frames": 99})])
def test_a_fragmented_mp4_gives_the_frames_of_a_plain_one(tmp_path, flags, rate, options):
    def numbers(name, **muxing):
        with av.open(str(tmp_path / name), "w", options=muxing) as container:
            stream = container.add_stream("libx264", rate=rate, options={"g": "4"})
            stream.width, stream.height = 32, 16
            for number in range(60):
                container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 16), (4 * number,) * 3))))
            container.mux(stream.encode(None))
        reference, decoder = MediaReference("video", str(tmp_path / name)), MediaDecoder(**options)
        return decoder.video_shape(reference), [round(np.mean(frame) / 4) for frame in decoder.frames(reference)]

    assert numbers("fragments.mp4", movflags=flags) == numbers("plain.mp4")


def tiff(values, deflate=False):
    """Spelled out, since Pillow writes neither unsigned 32 bits nor colour in them."""
    order, channels = values.dtype.str[0], values.shape[1] if values.ndim > 1 else 1
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: len(values), 257: 1, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 1 + (channels > 1)}
    tags |= {273: 134, 277: channels, 278: 1, 279: len(data), 339: " uif".index(values.dtype.kind)}
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return MediaReference("image", start + entries + bytes(4) + data)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *[(dtype, 0, white) for dtype in ("<f4", ">f4") for white in (1, 5, 255, 4000, 65535, 1e9)],
        *[(dtype, 0, white) for dtype in ("<i4", ">i4") for white in (255, 1023, 65535, 10**6, 2**31 - 1)],
        *[("<u4", 0, white) for white in (255, 65535, 2**32 - 1)],
        ("<f4", -1, 1),
        (">i2", -1024, 3071),
    ],
)
def test_a_32_bit_tiff_keeps_its_greys(dtype, black, white, deflate):
    reference = tiff(np.linspace(black, white, 256).round(9).astype(dtype), deflate)
    assert np.abs(np.asarray(MediaDecoder().image(reference))[0, :, 0] - np.arange(256)).max() <= 1


def test_a_dim_tiff_is_not_brightened_and_one_that_cannot_be_decoded_says_why():
    for values in (np.array([0.302, np.nan], "<f4"), np.array([77 * 257, 0], "<i4"), np.array([77 << 24, 0], "<u4")):
        assert np.asarray(MediaDecoder().image(tiff(values)))[0, :, 0].tolist() == [77, 0]
    with pytest.raises(RecordError, match="32 bits a channel"):
        MediaDecoder().image_shape(tiff(np.ones((4, 3), "<f4")))
