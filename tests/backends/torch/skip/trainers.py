"""Lightning and Hugging Face's Trainer on a list of batches, in one process or as one rank of many."""

import tempfile

import torch

from tests.backends.torch.skip.training import Net, adam, batch, loss_of, state_of


def batches_of(plan, rank, faulty_rank):
    """Two batches for each step. The first holds the fault, so the step must remember it."""
    return [
        batch(100 * rank + 2 * seed + part, fault if (part, rank) == (0, faulty_rank) else None)
        for seed, fault in plan
        for part in range(2)
    ]


def with_lightning(plan, rank=0, ranks=1):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, data):
            return loss_of(self.net, data)

        def validation_step(self, data):
            return loss_of(self.net, data)

        def configure_optimizers(self):
            return adam(self)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        use_distributed_sampler=False,
        barebones=True,
    )
    task = Task()
    loaders = (batches_of(plan, rank, ranks - 1), [batch(0)])
    trainer.fit(task, *(torch.utils.data.DataLoader(data, batch_size=None) for data in loaders))
    return state_of(task, *trainer.optimizers)


def with_hugging_face(plan, rank=0, ranks=1):
    import transformers

    class Model(Net):
        def forward(self, ids, noise, labels):
            return {"loss": loss_of(super().forward, (ids, noise, labels))}

    # The Trainer deals the batches out to the ranks in turn.
    dealt = zip(*(batches_of(plan, each, ranks - 1) for each in range(ranks)))
    rows = [dict(zip(("ids", "noise", "labels"), row)) for turn in dealt for data in turn for row in zip(*data)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo" if ranks > 1 else None,
            num_train_epochs=1,
            per_device_train_batch_size=6,
            gradient_accumulation_steps=2,
            train_sampling_strategy="sequential",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(Model(), arguments, train_dataset=rows)
        trainer.train()
    return state_of(trainer.model, trainer.optimizer)
