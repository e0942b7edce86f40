//! From VOC's annotations to a trained SSD, and from that to one of other classes.

use ferrocaffe_data::db::Cursor;
use ferrocaffe_data::image::{Encoding, Image};
use ferrocaffe_engine::random::Rng;
use ferrocaffe_proto::schema::AnnotatedDatum;
use prost::Message;

use crate::project::Project;
use crate::{Tests, tests};

pub const TESTS: Tests = tests![an_ssd_learns_and_is_fine_tuned, convert_annoset_stores_the_objects];
pub const GPU_TESTS: Tests = tests![an_ssd_learns_on_a_gpu];

const SIDE: usize = 32;

/// As in SSD's own definitions, the data and the loss are for training only.
const NET: &str = "
layer { name: 'data' type: 'AnnotatedData' top: ['data', 'label'] include { phase: TRAIN } data_param { source: 'db' batch_size: 8 }
        transform_param { scale: 0.01 mean_value: [40, 40, 40] mirror: true resize_param { height: 32 width: 32 }
                          expand_param { prob: 0.3 max_expand_ratio: 1.3 } } }
layer { name: 'a' type: 'Convolution' bottom: 'data' top: 'a'
        convolution_param { num_output: 12 kernel_size: 4 stride: 4 weight_filler { type: 'msra' } } }
layer { name: 'a_relu' type: 'ReLU' bottom: 'a' top: 'a' }
layer { name: 'b' type: 'Convolution' bottom: 'a' top: 'b'
        convolution_param { num_output: 16 kernel_size: 3 pad: 1 weight_filler { type: 'msra' } } }
layer { name: 'b_relu' type: 'ReLU' bottom: 'b' top: 'b' }
layer { name: 'loc' type: 'Convolution' bottom: 'b' top: 'loc' convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: 'conf' type: 'Convolution' bottom: 'b' top: 'conf' convolution_param { num_output: 3 kernel_size: 3 pad: 1 } }
layer { name: 'loc_last' type: 'Permute' bottom: 'loc' top: 'loc_last' permute_param { order: [0, 2, 3, 1] } }
layer { name: 'conf_last' type: 'Permute' bottom: 'conf' top: 'conf_last' permute_param { order: [0, 2, 3, 1] } }
layer { name: 'offsets' type: 'Flatten' bottom: 'loc_last' top: 'offsets' }
layer { name: 'scores' type: 'Flatten' bottom: 'conf_last' top: 'scores' }
layer { name: 'priors' type: 'PriorBox' bottom: ['b', 'data'] top: 'priors'
        prior_box_param { min_size: 11 clip: false variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: 'loss' type: 'MultiBoxLoss' bottom: ['offsets', 'scores', 'priors', 'label'] top: 'loss' include { phase: TRAIN }
        multibox_loss_param { num_classes: 3 code_type: CENTER_SIZE } }
";

fn annotation(name: &str, [left, top, right, bottom]: [usize; 4]) -> String {
    let edges = format!("<xmin>{}</xmin><ymin>{}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>", left + 1, top + 1);
    format!("<annotation><object><name>{name}</name><bndbox>{edges}</bndbox></object></annotation>")
}

/// Noise, with one square whose class is its bright channel.
fn write_squares(project: &Project, folder: &str, classes: &[&str], count: usize) {
    let mut rng = Rng::new(count as u64);
    for index in 0..count {
        let (class, side) = (index % classes.len(), 9 + rng.below(5));
        let [left, top] = [(); 2].map(|()| rng.below(SIDE - side));
        let value = |at: usize| {
            let is_inside =
                (top..top + side).contains(&(at / 3 / SIDE)) && (left..left + side).contains(&(at / 3 % SIDE));
            if is_inside && at % 3 == class { 230 } else { rng.below(80) as u8 }
        };
        let image = Image::new(3, SIDE, SIDE, (0..3 * SIDE * SIDE).map(value).collect()).unwrap();
        project.write(&format!("{folder}/{index}.png"), image.encode(Encoding::named("png").unwrap()).unwrap());
        project
            .write(&format!("{folder}/{index}.xml"), annotation(classes[class], [left, top, left + side, top + side]));
    }
}

fn learns(gpu: &str) {
    let project = Project::new();
    write_squares(&project, "train", &["blue", "green"], 100);
    write_squares(&project, "test", &["blue", "green"], 20);
    project.succeed("convert_annoset -label_map_file map.prototxt -encoded train db");
    project.write("net.prototxt", NET);
    let rule = "type: 'Adam' base_lr: 0.01 momentum: 0.9 lr_policy: 'poly' power: 1 max_iter: 300 random_seed: 1";
    project.write("solver.prototxt", format!("net: 'net.prototxt' solver_mode: CPU snapshot_prefix: 'run' {rule}"));
    project.succeed(&format!("train -solver solver.prototxt {gpu}"));
    let precision = |line: &str| {
        project.json(&format!("evaluate -json {gpu} {line}"), 0)["mean_average_precision"].as_f64().unwrap()
    };
    let trained = "-model net.prototxt -weights run_iter_300.caffemodel";
    assert!(precision(&format!("{trained} -labels map.prototxt test")) > 0.9);

    write_squares(&project, "other_photos", &["sky", "grass", "red rose"], 90);
    project.write("other_photos/broken.png", "no image");
    project.write("other_photos/broken.xml", annotation("ghost", [0, 0, 1, 1]));
    let log = project.succeed(&format!("finetune {trained} {gpu} -epochs 40 other_photos new"));
    log.assert_names(&[
        "broken.png",
        "72 images for training and 18 for validation",
        "Replacing layer 'conf' by 'conf_2'",
    ]);
    assert_eq!(project.read("new/labels.txt"), b"background\ngrass\nred rose\nsky\n");
    let new = "-model new/deploy.prototxt -weights new/weights.caffemodel -labels new/labels.txt";
    let (in_solver, afterwards) =
        (log.numbers("mean_average_precision = "), precision(&format!("{new} new/validation.txt")));
    assert!(afterwards > 0.9 && (f64::from(in_solver[9]) - afterwards).abs() < 0.02, "{in_solver:?} and {afterwards}");
    project.succeed(&format!("detect {new} other_photos/2.png")).assert_names(&["red rose"]);
    project.fail(&format!("finetune {trained} new/validation.txt newer"), &["validation.txt"]);
}

fn an_ssd_learns_and_is_fine_tuned() {
    learns("");
}

fn an_ssd_learns_on_a_gpu() {
    learns("-gpu 0");
}

fn convert_annoset_stores_the_objects() {
    let project = Project::new();
    for (name, channels, class) in [("a.jpg", 3, "1"), ("b.jpg", 1, "dog")] {
        project.write_image(&format!("voc/images/{name}"), [channels, 20, 40]);
        project.write(&format!("voc/boxes/{}.xml", &name[..1]), annotation(class, [4, 5, 30, 20]));
    }
    project.write("list.txt", "images/b.jpg boxes/b.xml\nimages/a.jpg boxes/a.xml\n");
    project.write("map.prototxt", "item { name: '1' label: 5 display_name: 'person' } item { name: 'dog' label: 9 }");
    let records = |name: &str| {
        let mut cursor = Cursor::open(&project.path(name)).unwrap();
        Vec::from_iter(
            std::iter::from_fn(|| cursor.next_record().unwrap())
                .map(|own| AnnotatedDatum::decode(&own.value[..]).unwrap()),
        )
    };
    let convert =
        "convert_annoset --anno_type=detection --label_type=xml --check_label=True --label_map_file=map.prototxt";
    project.succeed(&format!("{convert} --encode_type=jpg --encoded=True voc/ list.txt db"));
    let [dog, person] = &records("db")[..] else { panic!("two records were expected") };
    assert_eq!([dog, person].map(|record| record.annotation_group[0].group_label()), [9, 5]);
    let bbox = dog.annotation_group[0].annotation[0].bbox.unwrap();
    assert_eq!([bbox.xmin(), bbox.ymin(), bbox.xmax(), bbox.ymax()], [0.1, 0.25, 0.75, 1.0]);
    // The gray photo is stored in colour.
    let is_unchanged = |record: &AnnotatedDatum, name| record.datum.as_ref().unwrap().data() == project.read(name);
    assert!(is_unchanged(person, "voc/images/a.jpg") && !is_unchanged(dog, "voc/images/b.jpg"));

    project.succeed(&format!("{convert} -min_dim 10 -max_dim 16 voc small"));
    let small = records("small").remove(1);
    assert_eq!((small.datum.unwrap().data().len(), small.annotation_group), (3 * 8 * 16, dog.annotation_group.clone()));
    project.write("voc/boxes/b.xml", annotation("cat", [0, 0, 1, 1]));
    project.fail(&format!("{convert} voc other"), &["b.xml", "\"cat\"", "map.prototxt"]);
    project.fail("convert_annoset voc other", &["-label_map_file", "Usage"]);
    project.fail(&format!("{convert} voc db"), &["db exists already"]);
    assert!(project.names_with("other").is_empty());
}
