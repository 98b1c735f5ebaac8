import hydra
from train import train


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    train(lr=config.optimizer.lr, epochs=config.epochs)


main()
