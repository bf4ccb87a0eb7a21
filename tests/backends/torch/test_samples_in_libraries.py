"""The real libraries, each with one corrupt row: the first error names it."""

import pytest
import torch
from torch.utils.data import DataLoader

import safeops
from tests.process import output_of, run_script

VOCABULARY, LENGTH = 50, 8
# These libraries differ only in how they load rows. test_samples.py names rows after a native check, in every mode.
pytestmark = [pytest.mark.portable, pytest.mark.filterwarnings("ignore")]


def sentences():
    tokens = torch.randint(VOCABULARY, (64, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": list(row)} for row in tokens.tolist()]


def fine_tune(kind, rows, folder, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=8, n_layer=1, n_head=1, num_labels=3, pad_token_id=0
    )
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    transformers.Trainer(getattr(transformers, kind)(config), arguments, train_dataset=rows).train()


@pytest.mark.parametrize(
    ("mode", "options"),
    [("raise", {}), ("defer", {"gradient_accumulation_steps": 4, "dataloader_num_workers": 1})],
    ids=["plain", "accumulating"],
)
@pytest.mark.parametrize(("key", "op"), [("input_ids", "embedding"), ("labels", "cross_entropy")])
def test_the_trainer_names_a_language_models_bad_row(key, op, mode, options, tmp_path):
    rows = sentences()
    rows[37][key][7] = VOCABULARY
    safeops.enable(mode=mode)
    with pytest.raises(safeops.BadIndexError, match=rf"from dataset\[37\], at batch\['{key}'\]\[\d, 7\]") as caught:
        fine_tune("GPT2LMHeadModel", rows, tmp_path, **options)
    assert (caught.value.op, caught.value.samples) == (op, (37,))


def test_the_trainer_names_a_bad_class_among_tokens_with_its_number(tmp_path):
    rows = [{"input_ids": [7] * LENGTH, "label": 7 if index == 37 else index % 3} for index in range(64)]
    safeops.enable()
    with pytest.raises(safeops.BadIndexError) as caught:
        fine_tune("GPT2ForSequenceClassification", rows, tmp_path)
    assert caught.value.samples == (37,)


def test_a_position_past_the_table_is_not_blamed_on_a_token_with_its_number(tmp_path):
    rows = [{"input_ids": [1] * (LENGTH + 1), "label": 0} for _ in range(16)]
    for row in rows[::2]:
        row["input_ids"][LENGTH] = LENGTH
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match="Candidates") as caught:
        fine_tune("GPT2ForSequenceClassification", rows, tmp_path)
    assert (caught.value.module, caught.value.samples) == ("transformer.wpe", ())


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_tokens_that_are_masked_at_random_still_lead_to_their_row(mode):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), mask_token="1", pad_token="0"
    )
    rows = [{"input_ids": row["input_ids"]} for row in sentences()]
    rows[37]["input_ids"][3] = VOCABULARY
    torch.manual_seed(0)
    safeops.enable(mode=mode)
    with pytest.raises(safeops.BadIndexError) as caught:
        for batch in DataLoader(rows, 8, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer)):
            torch.nn.functional.embedding(batch["input_ids"], torch.ones(VOCABULARY, 2))
            safeops.check()
    assert caught.value.samples == (37,)


def classify(loader, labels_of=lambda batch: batch):
    with pytest.raises(safeops.BadIndexError) as caught:
        for batch in loader:
            torch.nn.functional.cross_entropy(torch.ones(len(labels_of(batch)), 3), labels_of(batch))
    return caught.value


LABELS = [3 if index == 37 else index % 3 for index in range(64)]


def test_pygs_loader_names_the_graph():
    graphs, loaders = pytest.importorskip("torch_geometric.data"), pytest.importorskip("torch_geometric.loader")
    rows = [graphs.Data(x=torch.ones(1 + label, 4), y=torch.tensor([label])) for label in LABELS]
    safeops.enable()
    assert "from dataset[37], at batch['y'][5]" in str(classify(loaders.DataLoader(rows, 16), lambda batch: batch.y))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_stateful_loader_names_the_row(workers):
    def new_loader():
        return stateful.StatefulDataLoader(LABELS, 8, num_workers=workers)

    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    safeops.enable()
    first, resumed = new_loader(), new_loader()
    for _ in zip(range(3), first):
        pass
    resumed.load_state_dict(first.state_dict())
    assert classify(resumed).samples == (37,)
    for loader in (first, resumed) if workers else ():
        loader._iterator._shutdown_workers()  # left to the garbage collector, each would take five seconds


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_mask_rcnn_names_the_image_with_a_bad_class(mode):
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=1)
    model = detection.MaskRCNN(backbone, 3, min_size=64, max_size=64, box_batch_size_per_image=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def sample(index):
        target = {
            "boxes": torch.tensor([[3.0, 3, 30, 30], [33, 33, 60, 60]]),
            "labels": torch.tensor([1, 3 if index == 5 else 2]),
            "masks": torch.ones(2, 64, 64, dtype=torch.uint8),
            "image_id": torch.tensor([index]),
        }
        return torch.rand(3, 64, 64), target

    safeops.enable(mode=mode)
    loader = DataLoader(list(map(sample, range(8))), 2, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows)))
    with pytest.raises(safeops.BadIndexError, match=r"from dataset\[5\], at batch\[1\]\[\d\]\['labels'\]\[1\]"):
        for images, targets in loader:
            sum(model(images, targets).values()).backward()
            optimizer.step()


ULTRALYTICS = """
import safeops.auto
import pathlib, random, cv2, numpy, torch
from ultralytics import settings
from ultralytics.cfg import get_cfg
from ultralytics.data import build_dataloader, build_yolo_dataset

settings.update(sync=False)
for folder in ("images", "labels"):
    pathlib.Path(folder).mkdir()
for index in range(8):
    cv2.imwrite(f"images/{index}.png", numpy.zeros((32, 32, 3), "uint8"))
    boxes = [f"{4 if (index, box) == (5, 0) else 1} 0.5 0.5 0.{5 + box} 0.5" for box in range(1 + index % 3)]
    pathlib.Path(f"labels/{index}.txt").write_text("\\n".join(boxes))
loss = safeops.safe_loss(lambda batch: torch.zeros(()), labels=lambda batch: batch["cls"], num_classes=3)
images = str(pathlib.Path("images").resolve())
for mosaic in (0.0, 1.0):
    names = {"names": dict(enumerate("abcde")), "nc": 5, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 32, "mosaic": mosaic}), images, 4, names)
    for _ in range(10):
        for batch in build_dataloader(dataset, 4, 0):
            try:
                loss(batch)
            except safeops.BadIndexError as error:
                print("refused", mosaic, error.samples, "5.png" in str(error))
print("scanned", *{tuple(safeops.scan(build_dataloader(dataset, 4, 0), loss)) for _ in map(random.seed, range(20))})
"""


@pytest.mark.thorough
def test_ultralytics_gives_the_images_path_and_a_mosaic_moves_no_blame(tmp_path):
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    output = output_of(run_script(tmp_path, ULTRALYTICS, MPLCONFIGDIR=str(tmp_path), **offline))
    refusals = {line.removeprefix("refused ") for line in output.splitlines() if line.startswith("refused ")}
    assert refusals == {"0.0 (5,) True", "1.0 (5,) True"}
    assert output.splitlines()[-1] == "scanned (5,)"  # although some mosaics crop the bad box away


@pytest.mark.slow
def test_a_loop_that_is_itself_compiled_names_its_sample():
    labels = torch.arange(32) % 3
    labels[21] = 7
    loss = torch.compiler.disable(lambda scores, labels: torch.nn.functional.cross_entropy(scores, labels))

    @torch.compile(backend="eager")
    def loop(loader):
        for batch in loader:
            loss(torch.ones(len(batch), 3), batch)

    safeops.enable()
    with pytest.raises(safeops.BadIndexError) as caught:
        loop(DataLoader(labels, 8, shuffle=True))
    assert caught.value.samples == (21,)
