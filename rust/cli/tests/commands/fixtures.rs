//! Small data sets and a net that learns them.

use ferrocaffe_data::image::{Encoding, Image};
use ferrocaffe_engine::random::Rng;

use crate::project::{Program, Project};

/// An epoch is ten batches. Caffe reads from the start when it resumes, so a run that resumes between epochs goes on as
/// if it had never stopped.
pub const NET: &str = "
name: 'Stripes'
layer { name: 'data' type: 'Data' top: ['data', 'label'] transform_param { scale: 0.00390625 }
        data_param { source: 'digits' backend: LMDB batch_size: 10 } }
layer { name: 'conv' type: 'Convolution' bottom: 'data' top: 'conv'
        convolution_param { num_output: 4 kernel_size: 4 stride: 4 weight_filler { type: 'xavier' } } }
layer { name: 'relu' type: 'ReLU' bottom: 'conv' top: 'conv' }
layer { name: 'fc' type: 'InnerProduct' bottom: 'conv' top: 'fc'
        inner_product_param { num_output: 10 weight_filler { type: 'xavier' } } }
layer { name: 'accuracy' type: 'Accuracy' bottom: ['fc', 'label'] top: 'accuracy' include { phase: TEST } }
layer { name: 'loss' type: 'SoftmaxWithLoss' bottom: ['fc', 'label'] top: 'loss' }
";

/// A name, in a prototxt's notation, that would be markup if it were not escaped.
pub const AWKWARD_NAME: &str = r#"</script></title><b id=\'x\'>]]>&amp;\"\033[31m\n猫"#;

fn noise(rng: &mut Rng, count: usize, limit: usize) -> Vec<u8> {
    (0..count).map(|_| rng.below(limit) as u8).collect()
}

impl Project {
    /// `net.prototxt`, and its database as `program` converts it.
    pub fn with_net(program: Program) -> Project {
        let project = Project::new();
        project.write_idx(100);
        project.run(program, "convert_mnist_data images.idx labels.idx digits");
        project.write("net.prototxt", NET);
        project
    }

    /// `solver.prototxt`, whose snapshots are called `run_iter_N`.
    pub fn write_solver(&self, fields: &str) {
        let common =
            "net: 'net.prototxt' base_lr: 0.02 momentum: 0.9 lr_policy: 'step' gamma: 0.9 stepsize: 15 display: 10";
        self.write("solver.prototxt", format!("{common} random_seed: 1 snapshot_prefix: 'run' {fields}"));
    }

    /// `images.idx` and `labels.idx`: noise, with a bright stripe whose height is the label.
    pub fn write_idx(&self, count: u32) {
        let (mut rng, labels) = (Rng::new(1), (0..count).map(|index| (index * 7 % 10) as u8).collect::<Vec<_>>());
        let mut images = [0x803, count, 28, 28].map(u32::to_be_bytes).concat();
        for &label in &labels {
            let mut image = noise(&mut rng, 28 * 28, 100);
            image[28 * (4 + 2 * usize::from(label))..][..56].fill(255);
            images.extend(image);
        }
        self.write("images.idx", images);
        self.write("labels.idx", [[0x801, count].map(u32::to_be_bytes).concat(), labels].concat());
    }

    /// CIFAR-10's six files, in the folder `cifar`.
    pub fn write_cifar(&self, records_per_file: usize) {
        let mut rng = Rng::new(2);
        let some = noise(&mut rng, 7 * 3073, 10);
        for name in ["data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch"] {
            let skipped = 3073 * rng.below(7);
            let bytes: Vec<u8> = some.iter().cycle().skip(skipped).take(records_per_file * 3073).copied().collect();
            self.write(&format!("cifar/{name}.bin"), bytes);
        }
    }

    /// A subfolder for each class, of noise with a bright stripe whose height is the class's position.
    pub fn write_class_folders(&self, root: &str, classes: &[&str], count: usize, [channels, side]: [usize; 2]) {
        let (mut rng, row) = (Rng::new(3), side * channels);
        for (position, class) in classes.iter().enumerate() {
            for index in 0..count {
                let mut pixels = noise(&mut rng, side * row, 100);
                pixels[2 * position * row..][..2 * row].fill(255);
                let image = Image::new(channels, side, side, pixels).unwrap();
                self.write(
                    &format!("{root}/{class}/{index}.png"),
                    image.encode(Encoding::named("png").unwrap()).unwrap(),
                );
            }
        }
    }

    /// An image of noise, in the format of its extension.
    pub fn write_image(&self, name: &str, [channels, height, width]: [usize; 3]) {
        let pixels = noise(&mut Rng::new(name.len() as u64), channels * height * width, 256);
        let encoding = Encoding::named(name.rsplit('.').next().unwrap()).unwrap();
        self.write(name, Image::new(channels, height, width, pixels).unwrap().encode(encoding).unwrap());
    }
}
